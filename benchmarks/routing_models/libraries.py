"""Models from the four libraries that have rules, and from three that have none."""

from functools import partial

import diffusers
import gymnasium
import monai.networks.nets as monai
import segmentation_models_pytorch as smp
import torch
import torch_geometric.nn as geometric
import torchaudio.models as audio
import torchvision.models as vision
from stable_baselines3 import dqn, ppo, sac, td3
from torch import nn, randn

from . import add, tokens

IMAGES = (2, 3, 224, 224)


def torchvision(name, run=IMAGES, device="meta", **options):
    add(f"torchvision/{name}", partial(vision.get_model, name, **options), run, device)


def detection_losses(model):
    target = {
        "boxes": torch.tensor([[4.0, 4, 40, 48]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64, dtype=torch.uint8),
        "keypoints": torch.tensor([[[20.0, 20, 1]] * 17]),
    }
    return model([torch.rand(3, 64, 64)] * 2, [target] * 2)


for name in (
    *("alexnet", "resnet18", "densenet121", "squeezenet1_1", "mobilenet_v3_small", "maxvit_t"),
    *("efficientnet_b0", "convnext_tiny", "swin_t", "vit_b_32", "shufflenet_v2_x0_5"),
):
    torchvision(name)
torchvision("googlenet", init_weights=False)
torchvision("r3d_18", (2, 3, 4, 32, 32))
for name in ("deeplabv3_resnet50", "fcn_resnet50"):
    torchvision(name, weights_backbone=None, aux_loss=True)
torchvision("lraspp_mobilenet_v3_large", weights_backbone=None)
SMALL = {"weights_backbone": None, "min_size": 64, "max_size": 64}
torchvision("maskrcnn_resnet50_fpn", detection_losses, "cpu", box_batch_size_per_image=8, **SMALL)
torchvision("retinanet_resnet50_fpn", detection_losses, "cpu", **SMALL)
torchvision("ssdlite320_mobilenet_v3_large", detection_losses, "cpu", weights_backbone=None)


def diffusion(name, run, **options):
    add(f"diffusers/{name}", lambda: getattr(diffusers, name)(**options), run)


def steps():
    return tokens(2)


TWO_LEVELS = {
    "block_out_channels": (64, 128),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
diffusion("UNet2DModel", lambda m: m(randn(2, 3, 32, 32), steps()))
diffusion("UNet2DConditionModel", lambda m: m(randn(2, 4, 16, 16), steps(), randn(2, 7, 1280)))
diffusion("AutoencoderKL", (2, 3, 32, 32), **TWO_LEVELS)
diffusion("VQModel", lambda m: m(randn(2, 3, 32, 32)).sample, **TWO_LEVELS)
diffusion(
    "DiTTransformer2DModel", lambda m: m(randn(2, 4, 32, 32), steps(), tokens(2)), num_layers=2
)
diffusion(
    "PixArtTransformer2DModel",
    lambda m: m(
        randn(2, 4, 32, 32), randn(2, 7, 4096), steps(), {"resolution": None, "aspect_ratio": None}
    ),
    num_layers=2,
    sample_size=32,
    caption_channels=4096,
)
diffusion(
    "SD3Transformer2DModel",
    lambda m: m(randn(2, 16, 32, 32), randn(2, 7, 4096), randn(2, 2048), steps()),
    num_layers=2,
)
diffusion(
    "FluxTransformer2DModel",
    lambda m: m(
        randn(2, 16, 64), randn(2, 7, 4096), randn(2, 768), randn(2), randn(16, 3), randn(7, 3)
    ),
    num_layers=2,
    num_single_layers=2,
)
diffusion(
    "ControlNetModel",
    lambda m: m(randn(2, 4, 16, 16), steps(), randn(2, 7, 1280), randn(2, 3, 128, 128)),
)


def on_graph(model, *more):
    return model(randn(30, 100), tokens(2, 90, vocabulary=30), *more)


class TwoConvolutions(nn.Module):
    def __init__(self, convolution, width=64, **options):
        super().__init__()
        self.conv1 = convolution(100, width, **options)
        self.conv2 = convolution(width, 7, **options)

    def forward(self, x, *graph):
        return self.conv2(self.conv1(x, *graph).relu(), *graph)


def graph(name, build, run=on_graph):
    add(f"torch_geometric/{name}", build, run, "cpu")


for name in ("GCN", "GraphSAGE", "GIN", "EdgeCNN"):
    graph(name, partial(getattr(geometric, name), 100, 64, 3, 7))
graph("GAT", partial(geometric.GAT, 100, 64, 3, 7, heads=4))
graph("GraphSAGE with jumping knowledge", partial(geometric.GraphSAGE, 100, 64, 3, 7, jk="cat"))
graph("GraphSAGE encoder", partial(geometric.GraphSAGE, 100, 64, 3))
graph("GCNConv", partial(TwoConvolutions, geometric.GCNConv, 16))
graph("TransformerConv", partial(TwoConvolutions, geometric.TransformerConv, heads=2, concat=False))
graph(
    "RGCNConv",
    partial(TwoConvolutions, geometric.RGCNConv, num_relations=3),
    lambda m: on_graph(m, tokens(90, vocabulary=3)),
)

STATES, ACTIONS = gymnasium.spaces.Box(-1, 1, (17,)), gymnasium.spaces.Box(-1, 1, (6,))
SCREENS, MOVES = gymnasium.spaces.Box(0, 255, (4, 84, 84), "uint8"), gymnasium.spaces.Discrete(18)


def policy(name, cls, observations, actions, run, **options):
    build = partial(cls, observations, actions, lambda _: 1e-3, **options)
    add(
        f"stable_baselines3/{name}",
        build,
        lambda m: run(m, torch.rand(2, *observations.shape)),
        "cpu",
    )


def actor_and_critic(model, observations):
    return model.actor(observations), model.critic(observations, randn(2, 6))


policy("PPO MlpPolicy", ppo.MlpPolicy, STATES, ACTIONS, nn.Module.__call__)
policy("PPO CnnPolicy", ppo.CnnPolicy, SCREENS, MOVES, nn.Module.__call__)
policy("SAC MlpPolicy", sac.MlpPolicy, STATES, ACTIONS, actor_and_critic)
policy("TD3 MlpPolicy", td3.MlpPolicy, STATES, ACTIONS, actor_and_critic)
policy("DQN CnnPolicy", dqn.CnnPolicy, SCREENS, MOVES, lambda m, x: m.q_net(x))

for name in ("Unet", "FPN", "DeepLabV3Plus", "PSPNet", "Segformer"):
    options = {"encoder_weights": None, "classes": 19, "aux_params": {"classes": 40}}
    add(f"smp/{name}", partial(getattr(smp, name), "resnet18", **options), (2, 3, 64, 64))

VOLUMES = (2, 1, 32, 32, 32)
add("monai/UNet", partial(monai.UNet, 3, 1, 14, (16, 32, 64), (2, 2)), VOLUMES)
add("monai/SegResNet", partial(monai.SegResNet, out_channels=3), VOLUMES)
add("monai/UNETR", partial(monai.UNETR, 1, 14, (32, 32, 32)), VOLUMES, "cpu")
add("monai/AttentionUnet", partial(monai.AttentionUnet, 3, 1, 2, (16, 32, 64), (2, 2)), VOLUMES)
add(
    "monai/DynUNet",
    partial(monai.DynUNet, 3, 1, 5, [3] * 4, [1, 2, 2, 2], [2] * 3, deep_supervision=True),
    VOLUMES,
)

add("torchaudio/Wav2Letter", audio.Wav2Letter, (2, 1, 4000))
add("torchaudio/DeepSpeech", partial(audio.DeepSpeech, 80, 256), (2, 1, 5, 80), "cpu")
add("torchaudio/ConvTasNet", audio.ConvTasNet, (2, 1, 800))
add(
    "torchaudio/wav2vec2",
    partial(audio.wav2vec2_base, encoder_layer_drop=0, aux_num_out=32),
    (2, 4000),
    "cpu",
)
add(
    "torchaudio/Conformer",
    partial(audio.Conformer, 80, 4, 320, 3, 31),
    lambda m: m(randn(2, 9, 80), torch.tensor([9, 9])),
    "cpu",
)
