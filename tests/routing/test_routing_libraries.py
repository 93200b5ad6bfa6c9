"""Routing of models from transformers, timm and PEFT."""

import subprocess
import sys

import peft
import pytest
import timm
import timm.optim
import torch
import transformers
from tiny_models import EXPERTS, HEAD_DIM, INNER, WIDTH, tiny
from torch import nn

from muon_adamw import route


def reasons(routing, *suffixes):
    """The one reason for all parameters whose names end in each suffix."""
    found = [
        {r.reason for r in routing.values() for n in r.names if n.endswith(s)} for s in suffixes
    ]
    assert all(len(each) == 1 for each in found), found
    return [each.pop() for each in found]


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen3_moe", "gpt_oss", "llama4_text", "deepseek_v3", "dbrx"]
)
def test_experts_go_to_muon_one_by_one_and_routers_do_not(model_type):
    routing = route(tiny(model_type))
    experts = [r for name, r in routing.items() if ".experts." in name]
    matrices = sorted(matrix for found in experts for matrix in found.matrices)
    assert matrices == [(INNER, WIDTH)] * 2 * EXPERTS + [(WIDTH, INNER)] * EXPERTS
    assert all(found.reason == "bias" for found in experts if found.algorithm == "adamw")
    assert [r.numel for r in routing.values() if r.reason == "expert router"] == [EXPERTS * WIDTH]


@pytest.mark.parametrize(
    ("model_type", "auto_class", "heads", "hidden"),
    [
        ("llama", "AutoModelForCausalLM", ["lm_head"], ["down_proj"]),
        ("llama", "AutoModelForSequenceClassification", ["score"], ["down_proj"]),
        ("llama", "AutoModel", [], ["down_proj"]),
        (
            "bert",
            "AutoModelForPreTraining",
            ["seq_relationship"],
            ["transform.dense", "pooler.dense"],
        ),
        ("roberta", "AutoModelForSequenceClassification", ["out_proj"], ["classifier.dense"]),
        ("distilbert", "AutoModelForSequenceClassification", ["classifier"], ["pre_classifier"]),
    ],
)
def test_heads(model_type, auto_class, heads, hidden):
    routing = route(tiny(model_type, auto_class))
    found = [name.split(".")[-2] for name, r in routing.items() if r.reason == "output head"]
    assert found == heads
    assert set(reasons(routing, *(f"{name}.weight" for name in hidden))) == {"hidden matrix"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "T5ForConditionalGeneration",
            {"relative_attention_bias.weight": "embedding", "wo.weight": "hidden matrix"},
        ),
        (
            "WhisperForConditionalGeneration",
            {"conv1.weight": "input layer", "proj_out.weight": "embedding"},
        ),
        (
            "ResNetForImageClassification",
            {"embedder.convolution.weight": "input layer", "classifier.1.weight": "output head"},
        ),
        (
            "Wav2Vec2ForCTC",
            {
                "conv_layers.0.conv.weight": "input layer",
                "original0": "gain",
                "original1": "hidden convolution",
                "lm_head.weight": "output head",
            },
        ),
        (
            "ViTForImageClassification",
            {
                "projection.weight": "input layer",
                "position_embeddings": "unknown role",
                "classifier.weight": "output head",
            },
        ),
        ("MambaForCausalLM", {"A_log": "gain", "conv1d.weight": "depthwise convolution"}),
    ],
)
def test_other_transformers_families(name, expected):
    cls = getattr(transformers, name)
    with torch.device("meta"):
        routing = route(cls(cls.config_class()))
    assert reasons(routing, *expected) == list(expected.values())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", {"fc.weight": "output head", "conv2.weight": "hidden convolution"}),
        (
            "convnext_atto",
            {
                "stem.0.weight": "input layer",
                "conv_dw.weight": "depthwise convolution",
                "gamma": "vector",
            },
        ),
        (
            "deit_tiny_distilled_patch16_224",
            {
                "patch_embed.proj.weight": "input layer",
                "head_dist.weight": "output head",
                "qkv.weight": "fused hidden matrices",
            },
        ),
    ],
)
def test_timm(name, expected):
    with torch.device("meta"):
        routing = route(timm.create_model(name))
    assert reasons(routing, *expected) == list(expected.values())


def test_a_library_model_inside_the_users_own():
    backbone = tiny("llama", "AutoModel")
    classifier = nn.ModuleDict([("out", nn.Linear(WIDTH, 3)), ("backbone", backbone)])
    assert route(classifier)["out.weight"].reason == "output head (a guess)"
    captioner = nn.ModuleDict([("project", nn.Linear(7, WIDTH)), ("text", tiny("llama"))])
    assert reasons(route(captioner), "project.weight", "lm_head.weight") == [
        "hidden matrix",
        "output head",
    ]


@pytest.mark.parametrize(
    ("model_type", "name", "heads"), [("llama", "k_proj", 2), ("bert", "query", 4)]
)
def test_per_head_cuts_unfused_projections(model_type, name, heads):
    routing = route(tiny(model_type, "AutoModel"), per_head=True)
    (found,) = (r for r in routing.values() if r.name.endswith(f"{name}.weight"))
    assert found.matrices == [(HEAD_DIM, WIDTH)] * heads


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lora_factors_are_whole_and_follow_their_layer():
    config = peft.LoraConfig(r=4, target_modules=["c_attn", "wte", "lm_head"], use_dora=False)
    routing = route(peft.get_peft_model(tiny("gpt2"), config), per_head=True)
    on_muon = {name.split(".", 6)[-1]: r.matrices for name, r in routing.items() if r.matrices}
    assert on_muon == {
        "c_attn.lora_A.default.weight": [(4, WIDTH)],
        "c_attn.lora_B.default.weight": [(3 * WIDTH, 4)],
    }
    assert reasons(routing, "lora_embedding_A.default", "lm_head.lora_A.default.weight") == [
        "embedding",
        "output head",
    ]


def test_saved_copies_are_routed_like_their_originals():
    config = peft.LoraConfig(
        r=4,
        target_modules=["o_proj"],
        modules_to_save=["embed_tokens", "lm_head", "qkv_proj"],
        use_dora=True,
    )
    routing = route(peft.get_peft_model(tiny("phi3"), config))
    copies = (
        f"{name}.modules_to_save.default.weight" for name in ("embed_tokens", "lm_head", "qkv_proj")
    )
    assert reasons(routing, *copies) == ["embedding", "output head", "fused hidden matrices"]
    assert reasons(routing, "lora_magnitude_vector.default.weight") == ["vector"]


def test_a_saved_classifier_is_a_head():
    model = tiny("roberta", "AutoModelForSequenceClassification")
    routing = route(peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")))
    assert reasons(routing, "default.out_proj.weight", "default.dense.weight") == [
        "output head",
        "hidden matrix",
    ]


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "llama4_text"])
def test_experts_without_the_flags_of_newer_versions_get_the_same_layout(model_type):
    def geometries():
        keys = ("muon_shape", "muon_split_sizes", "muon_interleaved", "muon_transposed")
        groups = route(model).param_groups
        return {n: [g.get(key) for key in keys] for g in groups for n in g["param_names"]}

    model = tiny(model_type)
    expected = geometries()
    for module in model.modules():
        vars(module).pop("is_transposed", None)
        vars(module).pop("is_concatenated", None)
    assert geometries() == expected


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "swinv2_tiny_window8_256", "xcit_nano_12_p16_224"]
)
def test_timm_models_keep_from_decay_what_timm_would(name):
    with torch.device("meta"):
        model = timm.create_model(name)
    groups = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.1).param_groups
    exempt = {id(p) for group in groups if not group["weight_decay"] for p in group["params"]}
    routing = route(nn.ModuleDict({"inside": torch.compile(model, backend="eager")}))
    decaying = {found.id for found in routing.values() if found.decay}
    assert not exempt & decaying
    assert {id(p) for p in model.parameters() if p.numel() > max(p.shape)} - exempt == decaying


def test_the_projections_of_clip_are_heads():
    with torch.device("meta"):
        routing = route(transformers.CLIPModel(transformers.CLIPConfig()))
    assert (
        reasons(routing, "text_projection.weight", "visual_projection.weight")
        == ["output head"] * 2
    )


def test_routing_imports_none_of_these_libraries():
    script = (
        "import sys, torch, muon_adamw; muon_adamw.route(torch.nn.Linear(2, 2));"
        "sys.exit(bool({'transformers', 'timm', 'peft', 'diffusers', 'torchvision',"
        "'torch_geometric', 'stable_baselines3'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
