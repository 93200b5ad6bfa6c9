"""Real models, given to `AutoMuonAdamW` as bare parameters, are routed as `route` would."""

import diffusers
import pytest
import timm
import torch
from peft import LoraConfig, get_peft_model
from tiny_models import tiny
from torch import nn

from muon_adamw import AutoMuonAdamW, route

pytestmark = pytest.mark.filterwarnings("error:AutoMuonAdamW", "ignore:fan_in_fan_out")

MODELS = {
    "gpt2": lambda: tiny("gpt2", tie_word_embeddings=False),
    "llama": lambda: tiny("llama", num_hidden_layers=2),
    "bert": lambda: tiny("bert", "AutoModelForSequenceClassification"),
    "t5": lambda: tiny("t5", "AutoModelForSeq2SeqLM", d_ff=20, d_kv=12, num_decoder_layers=1),
    "mixtral": lambda: tiny("mixtral"),
    "vit": lambda: timm.models.VisionTransformer(16, 8, embed_dim=32, depth=2, num_heads=2),
    "resnet": lambda: timm.create_model("resnet10t", channels=(16, 16, 32, 32)),
    "unet": lambda: diffusers.UNet2DModel(
        block_out_channels=(8, 8, 16, 16), norm_num_groups=4, layers_per_block=1
    ),
}
HEADS = {"bert": "classifier", "vit": "head", "resnet": "fc", "unet": "conv_out"}


def sides(model, optimizer):
    """By the model's names, each parameter's algorithm and matrices."""
    routing = optimizer.routing
    places = {
        id(p): routing[name]
        for group in routing.param_groups
        for name, p in zip(group["param_names"], group["params"], strict=True)
    }
    named = ((name, places[id(p)]) for name, p in model.named_parameters() if id(p) in places)
    return {name: (place.algorithm, place.matrices) for name, place in named}


def assert_as_routed(model, params):
    found, routing = sides(model, AutoMuonAdamW(params)), route(model)
    assert found == {name: (routing[name].algorithm, routing[name].matrices) for name in found}
    return {name for name, (algorithm, _) in found.items() if algorithm == "muon"}


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model(name):
    model = MODELS[name]()
    on_muon, head = assert_as_routed(model, model.parameters()), HEADS.get(name, "lm_head")
    assert on_muon
    assert model.get_parameter(f"{head}.weight").ndim > 1
    assert f"{head}.weight" not in on_muon


@pytest.mark.parametrize(
    ("name", "part"),
    [("llama", "model.layers.1"), ("vit", "blocks.1"), ("resnet", "layer4"), ("unet", "up_blocks")],
)
def test_the_top_blocks_alone_do_not_end_in_a_head(name, part):
    model = MODELS[name]()
    assert_as_routed(model, model.get_submodule(part).parameters())


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", "all-linear"),
        ("llama", ["q_proj", "lm_head"]),
        ("gpt2", ["c_attn", "c_proj"]),
        ("vit", ["qkv", "fc2"]),
        ("unet", ["to_q", "to_out.0"]),
    ],
)
def test_lora_factors_alone_go_to_muon_except_on_a_head(name, targets):
    model = get_peft_model(MODELS[name](), LoraConfig(target_modules=targets))
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    on_muon = assert_as_routed(model, trainable.values())
    assert on_muon == {name for name in trainable if "lm_head" not in name}


@pytest.mark.usefixtures("lone_rank")
def test_wrappers_change_nothing():
    model = MODELS["llama"]()
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model))
    assert len(assert_as_routed(model, wrapped.parameters())) == 14
