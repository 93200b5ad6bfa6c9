"""Models as people write them by hand, which no rule knows."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn, randn

from . import add, tokens


def mlp(*widths, activation=nn.ReLU, end=()):
    layers = [each for a, b in pairwise(widths) for each in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1], *end)


def module(forward, **members):
    """An instance of a new class with these members, declared in this order."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def case(run, device="meta"):
    return lambda build: add(f"handwritten/{build.__name__}", build, run, device) or build


def convolution(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


@case((2, 3, 16, 16))
def segmenter():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 21, 1))


@case((2, 3, 16, 16))
def denoiser():
    body = nn.Sequential(convolution(3, 64), convolution(64, 64), nn.Conv2d(64, 3, 3, padding=1))
    return module(lambda m, x: x - m.body(x), body=body)


@case(lambda m: (m.generator(randn(2, 100, 1, 1)), m.discriminator(randn(2, 3, 32, 32))))
def dcgan():
    def up(a, b, *options):
        return nn.ConvTranspose2d(a, b, 4, *options), nn.BatchNorm2d(b), nn.ReLU()

    last = nn.ConvTranspose2d(64, 3, 4, 2, 1)
    generator = nn.Sequential(
        *up(100, 256), *up(256, 128, 2, 1), *up(128, 64, 2, 1), last, nn.Tanh()
    )
    stages = convolution(3, 64, 2), convolution(64, 128, 2), convolution(128, 256, 2)
    discriminator = nn.Sequential(*stages, nn.Conv2d(256, 1, 4))
    return nn.ModuleDict({"generator": generator, "discriminator": discriminator})


@case(lambda m: (m(randn(2, 100)), m.discriminator(randn(2, 784))))
def mlp_gan():
    return module(
        lambda m, z: m.generator(z),
        generator=mlp(100, 256, 512, 784, end=[nn.Tanh()]),
        discriminator=mlp(784, 512, 256, 1),
    )


@case((2, 17))
def actor_critic():
    return module(
        lambda m, x: (m.actor(h := m.body(x)), m.critic(h)),
        body=mlp(17, 64, 64, activation=nn.Tanh, end=[nn.Tanh()]),
        actor=nn.Linear(64, 6),
        critic=nn.Linear(64, 1),
    )


@case((2, 8))
def dueling_q_network():
    def forward(m, x):
        advantage = m.advantage(h := m.features(x))
        return m.value(h) + advantage - advantage.mean()

    features = mlp(8, 128, end=[nn.ReLU()])
    return module(forward, features=features, advantage=mlp(128, 128, 18), value=mlp(128, 128, 1))


@case((2, 40))
def multi_task():
    heads = nn.ModuleDict(
        {"a": nn.Linear(128, 10), "b": nn.Linear(128, 100), "c": mlp(128, 64, 256)}
    )
    return module(
        lambda m, x: [head(m.body(x)) for head in m.heads.values()],
        body=mlp(40, 256, 128, end=[nn.ReLU()]),
        heads=heads,
    )


@case((2, 40))
def classifier_before_body():
    return module(lambda m, x: m.out(m.body(x)), out=nn.Linear(64, 10), body=mlp(40, 128, 64))


@case((2, 784))
def layers_in_reverse():
    return module(
        lambda m, x: m.c(m.b(m.a(x).relu()).relu()),
        c=nn.Linear(128, 47),
        b=nn.Linear(256, 128),
        a=nn.Linear(784, 256),
    )


@case(lambda m: [member(randn(2, 20)) for member in m])
def ensemble():
    return nn.ModuleList(mlp(20, 64, 64, 5) for _ in range(2))


@case((2, 784))
def decoder_before_encoder():
    return module(
        lambda m, x: m.decoder(m.encoder(x)), decoder=mlp(32, 256, 784), encoder=mlp(784, 256, 32)
    )


@case((2, 784))
def vae():
    def forward(m, x):
        h = m.fc1(x).relu()
        mean, log_variance = m.fc21(h), m.fc22(h)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return m.fc4(m.fc3(z).relu()), mean, log_variance

    sizes = {
        "fc1": (784, 400),
        "fc21": (400, 20),
        "fc22": (400, 20),
        "fc3": (20, 400),
        "fc4": (400, 784),
    }
    return module(forward, **{name: nn.Linear(*size) for name, size in sizes.items()})


@case((2, 1, 28, 28))
def lenet():
    def forward(m, x):
        x = F.max_pool2d(m.conv2(F.max_pool2d(m.conv1(x), 2)), 2).flatten(1)
        return m.fc3(m.fc2(m.fc1(x).relu()).relu())

    return module(
        forward,
        conv1=nn.Conv2d(1, 6, 5),
        conv2=nn.Conv2d(6, 16, 5),
        fc1=nn.Linear(256, 120),
        fc2=nn.Linear(120, 84),
        fc3=nn.Linear(84, 10),
    )


class Mixture(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 8)
        self.ffns = nn.ModuleList(mlp(width, 2 * width, width) for _ in range(8))

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        return sum(scores[..., at, None] * ffn(x) for at, ffn in enumerate(self.ffns))


class Block(nn.Module):
    def __init__(self, width, feed_forward):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed_forward = feed_forward

    def forward(self, x):
        x = x + self.out(F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1)))
        return x + self.feed_forward(x)


@case((2, 20))
def mixture_of_experts():
    return nn.Sequential(nn.Linear(20, 32), Mixture(32), nn.Linear(32, 10))


@case(lambda m: m(tokens(2, 5)))
def sparse_transformer():
    blocks = (Block(64, Mixture(64)) for _ in range(2))
    return nn.Sequential(nn.Embedding(500, 64), *blocks, nn.Linear(64, 500))


@case(lambda m: m(tokens(2, 5)))
def gpt_with_a_functional_head():
    return module(
        lambda m, x: m.norm(m.blocks(m.embed(x))) @ m.embed.weight.T,
        embed=nn.Embedding(500, 64),
        blocks=nn.Sequential(*(Block(64, mlp(64, 256, 64)) for _ in range(2))),
        norm=nn.LayerNorm(64),
    )


@case(lambda m: m(tokens(2, 5)), "cpu")
def lstm_tagger():
    return module(
        lambda m, x: (m.tags(h := m.lstm(m.embed(x))[0]), m.intent(h[:, -1])),
        embed=nn.Embedding(500, 50),
        lstm=nn.LSTM(50, 64, 2, bidirectional=True, batch_first=True),
        tags=nn.Linear(128, 45),
        intent=nn.Linear(128, 7),
    )


@case((2, 5, 12), "cpu")
def lstm_autoencoder():
    return module(
        lambda m, x: m.decoder(m.encoder(x)[0])[0], encoder=nn.LSTM(12, 64), decoder=nn.LSTM(64, 12)
    )


@case((2, 3, 16, 16))
def unet():
    def forward(m, x):
        skip = m.down1(x)
        return m.out(m.fuse(torch.cat([m.up(m.down2(skip)), skip], 1)))

    return module(
        forward,
        down1=convolution(3, 32),
        down2=convolution(32, 64, 2),
        up=nn.ConvTranspose2d(64, 32, 2, 2),
        fuse=convolution(64, 32),
        out=nn.Conv2d(32, 8, 1),
    )


@case(lambda m: m(randn(2, 300), randn(2, 40)))
def two_towers():
    return module(
        lambda m, a, b: m.users(a) @ m.items(b).T, users=mlp(300, 256, 64), items=mlp(40, 256, 64)
    )
