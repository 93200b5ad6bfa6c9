"""Heads, routers and exemptions from decay in hand-written models, found without running them."""

import itertools
import re
from ast import literal_eval

import pytest
import torch
from handwritten import mlp, model_of, off_muon
from torch import nn

from muon_adamw import Layout, register_rule, route

HEAD, ROUTER, INPUT = "output head (a guess)", "router or gate (a guess)", "input layer"


def generator():
    middle = nn.ConvTranspose2d(64, 32, 4), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(nn.ConvTranspose2d(20, 64, 4), *middle, nn.ConvTranspose2d(32, 3, 4))


def discriminator():
    return nn.Sequential(nn.Conv2d(3, 32, 4), nn.Conv2d(32, 64, 4), nn.Conv2d(64, 1, 4))


def body():
    return mlp(17, 64, 64, end=[nn.ReLU()])


class Block(nn.Module):
    def __init__(self, width=16, **more):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        for name, member in more.items():
            self.add_module(name, member)


CASES = {
    "convolutions": (
        nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 21, 1)),
        {"0": INPUT, "2": HEAD},
    ),
    "a depthwise filter after the head": (
        nn.Sequential(*discriminator()[:2], nn.Conv2d(64, 40, 1), nn.Conv2d(40, 40, 3, groups=40)),
        {"0": INPUT, "2": HEAD, "3": "depthwise convolution"},
    ),
    "a generator": (generator(), {"0": INPUT, "4": HEAD}),
    "a convolutional GAN": (
        model_of(g=generator(), d=discriminator()),
        {"g.0": INPUT, "g.4": HEAD, "d.0": INPUT, "d.2": HEAD},
    ),
    "a dense GAN": (
        model_of(g=mlp(20, 64, 784), d=mlp(784, 64, 1)),
        {"g.2": HEAD, "d.2": HEAD},
    ),
    "a dense GAN, discriminator first": (
        model_of(d=mlp(784, 64, 1), g=mlp(20, 64, 784)),
        {"g.2": HEAD, "d.2": HEAD},
    ),
    "an actor and a critic": (
        model_of(body=body(), actor=nn.Linear(64, 6), critic=nn.Linear(64, 1)),
        {"actor": HEAD, "critic": HEAD},
    ),
    "three tasks": (
        model_of(body=body(), a=nn.Linear(64, 128), b=nn.Linear(64, 32), c=mlp(64, 48, 10)),
        {"a": HEAD, "b": HEAD, "c.2": HEAD},
    ),
    "a list of like heads": (
        model_of(body=body(), heads=nn.ModuleList(mlp(64, 64, 32) for _ in range(2))),
        {"heads.0.2": HEAD, "heads.1.2": HEAD},
    ),
    "a last head as wide as the body": (
        model_of(body=body(), classes=nn.Linear(64, 10), features=nn.Linear(64, 64)),
        {"classes": HEAD, "features": HEAD},
    ),
    "a classifier before its body": (
        model_of(classifier=nn.Linear(32, 10), body=mlp(16, 64, 32)),
        {"classifier": HEAD},
    ),
    "two models in a list": (
        nn.ModuleList([mlp(8, 32, 32, 5), mlp(8, 32, 32, 5)]),
        {"0.4": HEAD, "1.4": HEAD},
    ),
    "two autoencoders": (
        [mlp(48, 96, 48), mlp(48, 96, 48)],
        {"0.2": HEAD, "1.2": HEAD},
    ),
    "an encoder and a head, passed apart": ([mlp(20, 64, 48), nn.Linear(48, 5)], {"1": HEAD}),
    "a recurrent head": (
        model_of(encoder=nn.GRU(12, 64), decoder=nn.LSTM(64, 12, 2)),
        {"decoder.weight_ih_l1": HEAD, "decoder.weight_hh_l1": HEAD},
    ),
    "one narrow block": (model_of(block=Block(), out=nn.Linear(16, 99)), {"out": HEAD}),
    "a router beside a list": (
        nn.Sequential(
            model_of(
                router=nn.Linear(32, 8), ffns=nn.ModuleList(mlp(32, 64, 32) for _ in range(8))
            ),
            nn.Linear(32, 10),
        ),
        {"0.router": ROUTER, "1": HEAD},
    ),
    "a router with more rows than columns, beside a stack": (
        nn.Sequential(model_of(w=torch.ones(64, 32, 8), gate=nn.Linear(32, 64)), nn.Linear(32, 10)),
        {"0.gate": ROUTER, "0.w": "unknown role", "1": HEAD},
    ),
    "gates in repeated blocks": (
        nn.Sequential(*(Block(gate=nn.Linear(16, 2), last=nn.Linear(16, 16)) for _ in range(2))),
        {"0.gate": ROUTER, "1.gate": ROUTER},
    ),
    "a latent's mean and variance": (
        model_of(
            encode=nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 64, 3), nn.ReLU()),
            decode=nn.Sequential(nn.Conv2d(64, 16, 3), nn.Conv2d(16, 1, 3)),
            mean=nn.Linear(1024, 48),
            variance=nn.Linear(1024, 48),
            unflatten=nn.Linear(48, 1024),
        ),
        {"encode.0": INPUT, "decode.1": HEAD, "mean": HEAD, "variance": HEAD},
    ),
    "frames that a second network refines": (
        model_of(
            decoder=model_of(rnn=nn.GRU(20, 512), frame=nn.Linear(512, 40), stop=nn.Linear(512, 1)),
            postnet=nn.Sequential(nn.Conv1d(40, 64, 5), nn.Conv1d(64, 40, 5)),
        ),
        {"decoder.frame": HEAD, "decoder.stop": HEAD, "postnet.1": HEAD},
    ),
    "an attention that declares its output first": (
        model_of(
            attend=model_of(out=nn.Linear(64, 64), qkv=nn.Linear(64, 192)), c=nn.Linear(64, 9)
        ),
        {"c": HEAD},
    ),
    "a gated feed-forward block that narrows": (
        model_of(
            ffn=model_of(gate=nn.Linear(128, 48), up=nn.Linear(128, 48), down=nn.Linear(48, 128)),
            out=nn.Linear(128, 9),
        ),
        {"out": HEAD},
    ),
    "a final layer beside its modulation": (
        model_of(body=body(), final=model_of(linear=nn.Linear(64, 48), scale=nn.Linear(96, 64))),
        {"final.linear": HEAD, "final.scale": HEAD},
    ),
    "an autoencoder of many channels": (
        model_of(
            encoder=nn.Sequential(nn.Conv1d(128, 96, 3), nn.Conv1d(96, 80, 3)),
            decoder=nn.Sequential(nn.Conv1d(40, 96, 3), nn.Conv1d(96, 128, 3)),
        ),
        {"encoder.0": INPUT, "decoder.1": HEAD},
    ),
    "a low-rank pair": (
        nn.Sequential(model_of(a=nn.Linear(64, 4), b=nn.Linear(4, 64)), nn.Linear(64, 10)),
        {"1": HEAD},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_head_is_found_and_nothing_else(name):
    model, expected = CASES[name]
    assert off_muon(route(model)) == expected


@pytest.mark.parametrize("last", [10, 47, 300])
def test_no_order_of_declaration_puts_a_head_on_muon(last):
    layers = {"a": (100, 256), "b": (256, 128), "c": (128, 128), "head": (128, last)}
    for order in itertools.permutations(layers):
        routing = route(model_of(**{name: nn.Linear(*layers[name]) for name in order}))
        assert routing["head.weight"].algorithm == "adamw", order


@pytest.mark.parametrize("order", ["abch", "habc", "bach"])
def test_a_head_as_wide_as_the_input_is_found_first_or_last(order):
    layers = {"a": (100, 256), "b": (256, 128), "c": (128, 128), "h": (128, 100)}
    assert "h" in off_muon(route(model_of(**{name: nn.Linear(*layers[name]) for name in order})))


def test_a_layer_of_the_users_own_type_can_be_a_head_unless_a_rule_says_that_it_is_hidden():
    layer = model_of(weight=torch.ones(5, 64))
    model = model_of(body=body(), out=layer)
    with register_rule(type(layer), {"weight": "hidden"}):
        assert off_muon(route(model)) == {"out": HEAD}
        for declaration in ("hidden", Layout()):
            with register_rule(type(model), {"out": declaration}):
                assert off_muon(route(model)) == {}


def test_a_model_can_exempt_its_parameters_from_decay():
    tables = {name: torch.ones(4, 8) for name in ("listed", "a_keyword", "flagged", "s4", "plain")}
    inner = model_of(**tables, A_log=torch.ones(4, 8), mix=nn.Linear(8, 8))
    type(inner).no_weight_decay = lambda self: {"listed", "mi*.weight", "absent"}
    type(inner).no_weight_decay_keywords = lambda self: {"keyword"}
    inner.flagged._no_weight_decay = True
    inner.s4._optim = {"lr": 1e-3, "weight_decay": 0.0}
    model = model_of(inner=inner, listed=torch.ones(4, 8), out=nn.Linear(8, 2))
    routing = route(model)
    assert set(off_muon(routing)) == {"listed", "inner.plain", "out"}
    assert (routing["inner.mix.weight"].algorithm, routing["inner.mix.weight"].decay) == (
        "muon",
        False,
    )
    assert route(model, overrides={"inner.listed": {"weight_decay": 0.1}})["inner.listed"].decay


def test_the_suggested_override_moves_only_matrices():
    def layer():
        return model_of(
            w=torch.ones(32, 24, 40),
            b=torch.ones(32, 40),
            attention=torch.ones(1, 24, 40),
            per_head=torch.ones(8, 64),
            inner=model_of(w=torch.ones(1, 24, 40)),
        )

    model = model_of(layers=nn.ModuleList([layer(), layer()]))
    suggested = literal_eval(re.search(r"overrides=(\{.*\})", route(model).advice)[1])
    routing = route(model, overrides=suggested)
    assert [n for n, found in routing.items() if found.matrices] == ["layers.0.w", "layers.1.w"]
    assert routing.advice is None
