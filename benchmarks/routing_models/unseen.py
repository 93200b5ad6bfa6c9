"""Twenty models that were first routed only after the rules had been written."""

from functools import partial

import diffusers
import monai.networks.nets as monai
import segmentation_models_pytorch as smp
import torch
import torch_geometric.nn as geometric
import torchaudio.models as audio
import torchvision.models as vision
from torch import randn

from . import add, tokens


def unseen(name, build, run, device="meta"):
    add(f"unseen/{name}", build, run, device)


def lengths(count):
    return torch.full((2,), count)


def edges():
    return tokens(2, 90, vocabulary=30)


VOLUMES = (2, 1, 32, 32, 32)

unseen("mnasnet1_0", vision.mnasnet1_0, (2, 3, 64, 64))
unseen("s3d", vision.video.s3d, (2, 3, 16, 224, 224))
unseen("AutoencoderTiny", diffusers.AutoencoderTiny, (2, 3, 32, 32), "cpu")
unseen(
    "PriorTransformer",
    partial(diffusers.PriorTransformer, num_layers=2),
    lambda m: m(randn(2, 768), tokens(2), randn(2, 768), randn(2, 77, 768)),
)
unseen(
    "UNet3DConditionModel",
    partial(diffusers.UNet3DConditionModel, layers_per_block=1),
    lambda m: m(randn(2, 4, 2, 16, 16), tokens(2), randn(2, 7, 1024)),
)
unseen(
    "SanaTransformer2DModel",
    partial(diffusers.SanaTransformer2DModel, num_layers=2),
    lambda m: m(randn(2, 32, 32, 32), randn(2, 7, 2304), tokens(2)),
)
unseen(
    "AttentiveFP",
    partial(geometric.AttentiveFP, 39, 64, 12, 10, 2, 2),
    lambda m: m(randn(30, 39), edges(), randn(90, 10), torch.zeros(30, dtype=torch.long)),
    "cpu",
)
unseen(
    "LINKX",
    partial(geometric.LINKX, 30, 100, 64, 7, 2),
    lambda m: m(randn(30, 100), edges()),
    "cpu",
)
for name in ("UnetPlusPlus", "MAnet", "Linknet", "UPerNet"):
    build = partial(getattr(smp, name), "resnet18", encoder_weights=None, classes=32)
    unseen(name, build, (2, 3, 128, 128))
unseen("VNet", partial(monai.VNet, out_channels=14), VOLUMES)
unseen("SwinUNETR", partial(monai.SwinUNETR, 1, 14, spatial_dims=2), (2, 1, 64, 64), "cpu")
unseen("BasicUNetPlusPlus", partial(monai.BasicUNetPlusPlus, deep_supervision=True), VOLUMES)
unseen(
    "VarAutoEncoder",
    partial(monai.VarAutoEncoder, 2, (1, 32, 32), 1, 64, (16, 32, 64), (2, 2, 2)),
    (2, 1, 32, 32),
)
unseen("HDemucs", partial(audio.HDemucs, ["a", "b"], channels=16), (1, 2, 8192), "cpu")
unseen(
    "WaveRNN",
    partial(audio.WaveRNN, [2, 2], 256, 4, n_res_block=2),
    lambda m: m(randn(2, 1, 8), randn(2, 1, 128, 6)),
    "cpu",
)
unseen(
    "Tacotron2",
    audio.Tacotron2,
    lambda m: m(tokens(2, 5), lengths(5), randn(2, 80, 3), lengths(3))[:3],
    "cpu",
)
unseen("SquimObjective", audio.squim_objective_base, (1, 4000), "cpu")
