"""Routing of models from diffusers, torchvision, torch_geometric and stable-baselines3."""

import importlib

import diffusers
import gymnasium
import pytest
import torch
import torchvision
from handwritten import model_of, off_muon
from stable_baselines3 import dqn, ppo, sac, td3
from torch import nn

from muon_adamw import route

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def on_the_meta_device():
    with torch.device("meta"):
        yield


def heads(model):
    """The layers that are off Muon for being, or for perhaps being, heads or routers."""
    reasons = off_muon(route(model)).items()
    return {name for name, reason in reasons if "head" in reason or "router" in reason}


TRANSFORMER = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("UNet2DModel", {"layers_per_block": 1}, {"conv_out"}),
        ("UNet2DConditionModel", {"layers_per_block": 1}, {"conv_out"}),
        ("AutoencoderKL", {}, {"decoder.conv_out"}),
        ("VQModel", {}, {"decoder.conv_out"}),
        ("PixArtTransformer2DModel", {**TRANSFORMER, "caption_channels": 24}, {"proj_out"}),
        ("DiTTransformer2DModel", TRANSFORMER, {"proj_out_2"}),
    ],
)
def test_diffusers(name, options, expected):
    assert heads(getattr(diffusers, name)(**options)) == expected


def test_modulations_and_gated_projections_are_cut_into_their_parts():
    dit = route(diffusers.DiTTransformer2DModel(**TRANSFORMER, activation_fn="geglu"))
    assert dit["transformer_blocks.0.norm1.linear.weight"].matrices == [(32, 32)] * 6
    assert dit["transformer_blocks.0.ff.net.0.proj.weight"].matrices == [(128, 32)] * 2
    assert dit["proj_out_1.weight"].matrices == [(32, 32)] * 2
    flux = route(diffusers.FluxTransformer2DModel(**TRANSFORMER, num_single_layers=1))
    assert flux["single_transformer_blocks.0.norm.linear.weight"].matrices == [(32, 32)] * 3
    assert flux["norm_out.linear.weight"].matrices == [(32, 32)] * 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "maskrcnn_resnet50_fpn",
            {
                *("rpn.head.cls_logits", "rpn.head.bbox_pred"),
                *("roi_heads.box_predictor.cls_score", "roi_heads.box_predictor.bbox_pred"),
                "roi_heads.mask_predictor.mask_fcn_logits",
            },
        ),
        (
            "retinanet_resnet50_fpn",
            {"head.classification_head.cls_logits", "head.regression_head.bbox_reg"},
        ),
        ("deeplabv3_resnet50", {"classifier.4"}),
    ],
)
def test_torchvision_detection_and_segmentation(name, expected):
    assert heads(torchvision.models.get_model(name, weights_backbone=None)) == expected


def test_torchvision_classifiers():
    assert heads(torchvision.models.squeezenet1_1()) == {"classifier.1"}
    swin = torchvision.models.swin_t()
    assert route(swin)["features.1.0.attn.qkv.weight"].matrices == [(96, 96)] * 3
    assert route(swin, per_head=True)["features.1.0.attn.qkv.weight"].matrices == [(32, 96)] * 9


def test_a_library_model_with_the_users_own_heads():
    backbone = torchvision.models.resnet18()
    backbone.fc = nn.Identity()
    assert heads(model_of(a=nn.Linear(512, 9), net=backbone, b=nn.Linear(512, 70))) == {"a", "b"}
    backbone.fc = nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 9))
    assert heads(backbone) == {"fc.2"}


@pytest.fixture
def geometric(monkeypatch):
    if not hasattr(torch.jit, "script"):  # Importing torch_geometric 2.8 calls it.
        monkeypatch.setattr(torch.jit, "script", lambda decorated: decorated, raising=False)
    with torch.device("cpu"):
        return importlib.import_module("torch_geometric.nn")


def test_torch_geometric(geometric):
    routing = route(geometric.GAT(100, 64, 2, 7, heads=4))
    assert routing["convs.0.lin.weight"].matrices == [(64, 100)]
    assert set(off_muon(routing)) == {"convs.1.lin"}
    assert heads(geometric.GraphSAGE(100, 64, 2)) == {"convs.1.lin_l", "convs.1.lin_r"}
    relational = model_of(a=geometric.RGCNConv(100, 16, 3), b=geometric.RGCNConv(16, 7, 3))
    assert route(relational)["a.weight"].matrices == [(16, 100)] * 3
    assert heads(relational) == {"b", "b.root"}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (ppo.MlpPolicy, {"action_net", "value_net"}),
        (sac.MlpPolicy, {"actor.mu", "actor.log_std", "critic.qf0.2", "critic.qf1.2"}),
        (td3.MlpPolicy, {"actor.mu.2", "critic.qf0.2", "critic.qf1.2"}),
        (dqn.MlpPolicy, {"q_net.q_net.2"}),
    ],
)
def test_stable_baselines3(policy, expected):
    # With one width everywhere, only the rules can tell the heads.
    box = gymnasium.spaces.Box(-1, 1, (8,))
    actions = gymnasium.spaces.Discrete(8) if policy is dqn.MlpPolicy else box
    with torch.device("cpu"):
        model = policy(box, actions, lambda _: 1e-3, net_arch=[8])
    assert {name for name in heads(model) if "target" not in name} == expected
