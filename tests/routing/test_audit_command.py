import json

import diffusers
import huggingface_hub
import pytest
import torch
import torchvision
import transformers
from tiny_models import tiny

from muon_adamw import AutoMuonAdamW, MuonAdamW, route
from muon_adamw.tools.cli import main


def audit_json(capsys, *arguments):
    assert main(["audit", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_folder_and_its_config_give_the_models_routing(tmp_path, capsys):
    model = tiny("llama", "AutoModelForSequenceClassification")
    model.save_pretrained(tmp_path)
    expected = {"model": "LlamaForSequenceClassification", **route(model).to_dict()}
    assert audit_json(capsys, tmp_path) == audit_json(capsys, tmp_path / "config.json") == expected


def test_the_full_deepseek_v3_needs_no_weights(tmp_path, capsys):
    transformers.DeepseekV3Config().save_pretrained(tmp_path)
    found = audit_json(capsys, tmp_path)
    assert round(sum(found["numel"].values()) / 1e9) == 671
    assert len(found["rows"]) < 30


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_gpt2_as_editors_save_it(tmp_path, capsys, encoding):
    (tmp_path / "config.json").write_text('{\r\n"model_type": "gpt2"\r\n}', encoding=encoding)
    assert main(["audit", str(tmp_path)]) == 0
    table = capsys.readouterr().out
    assert "embedding, tied to lm_head.weight" in table
    assert f"Muon {12 * 12 * 768**2:,} (68.3%)" in table
    assert "= 124,439,808 trainable elements" in table


def test_options_reach_the_routing(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    found = audit_json(capsys, tmp_path, "--per-head", "--override", "*.mlp.*=adamw")
    assert found["numel"]["muon"] == 4 * 768**2
    assert found["rows"][0]["matrices"] == [{"count": 36, "rows": 64, "columns": 768}]


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_memory_of_smollm2_in_bfloat16(tmp_path, capsys, key):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    heads = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = {"model_type": "llama", key: "bfloat16", "tie_word_embeddings": True, **sizes, **heads}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["audit", str(tmp_path)]) == 0
    assert "Optimizer state: 1.19 GB (AdamW alone: 538 MB)" in capsys.readouterr().out
    assert torch.get_default_dtype() == torch.float32


def held_bytes(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if torch.is_tensor(value))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_memory_is_what_the_optimizers_hold_for_the_loaded_model(tmp_path, capsys, dtype):
    # Of a T5 in float16, transformers loads some layers in float32.
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=12, num_layers=1)
    transformers.T5ForConditionalGeneration(config).to(dtype).save_pretrained(tmp_path)
    found = audit_json(capsys, tmp_path)
    model = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype="auto")
    assert found["state_bytes"] == held_bytes(MuonAdamW.from_model(model))
    assert found["auto_state_bytes"] == held_bytes(AutoMuonAdamW(model.parameters(), model=model))
    assert found["adamw_only_state_bytes"] == held_bytes(torch.optim.AdamW(model.parameters()))


def test_a_timm_config(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "num_classes": 1000}')
    assert sum(audit_json(capsys, tmp_path)["numel"].values()) == 11_689_512


@pytest.fixture
def pipeline(tmp_path):
    """A diffusers pipeline, saved without its weights."""
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    saved = diffusers.LDMPipeline(
        diffusers.VQModel(**sizes),
        diffusers.UNet2DModel(**sizes, **blocks),
        diffusers.DDIMScheduler(),
    )
    saved.save_pretrained(tmp_path)
    for weights in tmp_path.glob("*/*.safetensors"):
        weights.unlink()
    return saved


def test_a_diffusers_pipeline_gives_its_denoiser_or_the_chosen_part(tmp_path, capsys, pipeline):
    unet = {"model": "UNet2DModel", **route(pipeline.unet).to_dict()}
    for target in ("", "model_index.json", "unet", "unet/config.json"):
        assert audit_json(capsys, tmp_path / target) == unet
    autoencoder = {"model": "VQModel", **route(pipeline.vqvae).to_dict()}
    assert audit_json(capsys, tmp_path, "--subfolder", "vqvae") == autoencoder


def test_only_configs_of_a_pipeline_are_downloaded(tmp_path, capsys, monkeypatch, pipeline):
    asked = []

    def download(name, file, subfolder):
        asked.append(file)
        if not (path := tmp_path / (subfolder or "") / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert audit_json(capsys, "someone/pipeline")["model"] == "UNet2DModel"
    assert asked == ["config.json", "model_index.json", "config.json"]


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("torchvision:regnet_y_400mf", {}),  # It computes its widths with tensors.
        ("torchvision.models.segmentation:lraspp_mobilenet_v3_large", {"weights_backbone": None}),
    ],
)
def test_a_torchvision_model_needs_no_weights(capsys, monkeypatch, target, options):
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", None)
    model = torchvision.models.get_model(target.partition(":")[2], **options)
    assert audit_json(capsys, target) == {"model": type(model).__name__, **route(model).to_dict()}


def test_a_function_is_called_on_the_meta_device(tmp_path, capsys, monkeypatch):
    (tmp_path / "enormous_model.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    print('building')\n"
        "    return nn.Sequential(nn.Linear(10**6, 10**6), nn.Linear(10**6, 2))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert audit_json(capsys, "enormous_model:build")["numel"]["muon"] == 10**12


@pytest.mark.parametrize(("model_type", "status"), [("gpt2", 0), ("homemade", 1)])
def test_code_beside_a_config_is_never_run(tmp_path, capsys, model_type, status):
    marker = tmp_path / "ran"
    (tmp_path / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = {"model_type": model_type, "n_layer": 1, "auto_map": auto_map}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["audit", str(tmp_path)]) == status
    assert not marker.exists()
    assert status == 0 or "runs no code" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        ("{", "config.json", "is not valid JSON"),
        ("[]", "config.json", "has no 'model_type'"),
        ('{"architecture": "nothing"}', ".", "has no model 'nothing'"),
        ('{"_class_name": "DDPMScheduler"}', ".", "has no model 'DDPMScheduler'"),
        ('{"_class_name": "OwnPipeline", "a": ["b", "C"]}', ".", "of a; --subfolder chooses"),
        ('{"_class_name": "VQModel", "in_channels": null}', ".", "what config.json describes"),
        ("", "torchvision:resnet5", "did you mean resnet50"),
        ("", "missing.json", "no such file or folder"),
        ("", "builtins:dict", "returned a dict, not a torch.nn.Module"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, capsys, monkeypatch, content, target, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "config.json").write_text(content)
    assert main(["audit", target]) == 1
    output = capsys.readouterr()
    assert message in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)
