"""Routes every causal language model in transformers, and 30 timm models, on the meta device.

    python benchmarks/routing_sweep.py [--full-depth] [--show] [NAME ...]

It checks each routing against what the model itself says, and lists outliers to read. Run it after
upgrading either library: a new family with its own kind of experts fails here first.
"""

import argparse
import sys
import warnings
from functools import partial

import timm
import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from muon_adamw import audit, route

TIMM_MODELS = """
resnet18 resnext50_32x4d seresnet50 densenet121 vgg11 regnety_016 efficientnet_b0 inception_v3
mobilenetv3_small_100 convnext_tiny convnextv2_atto dm_nfnet_f0 repvgg_a0 vit_tiny_patch16_224
deit_tiny_distilled_patch16_224 beit_base_patch16_224 eva02_tiny_patch14_224 cait_xxs24_224
swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 maxvit_tiny_tf_224 coatnet_0_rw_224 levit_128s
mixer_s16_224 gmlp_s16_224 poolformer_s12 pvt_v2_b0 xcit_nano_12_p16_224
mobilevit_xxs hiera_tiny_224
""".split()  # noqa: SIM905
# Enough for every kind of layer in the families that mix several.
DEPTH = 6
LOW_MUON_SHARE = 0.8
LARGE_UNKNOWN = 100_000


def build_causal_lm(model_type, full_depth):
    cls = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    if not full_depth:
        try:
            config = cls.config_class()
            text = config.get_text_config()
            text.num_hidden_layers = min(text.num_hidden_layers, DEPTH)
            return cls(config)
        except Exception:  # Some configurations tie other lists to the depth.
            pass
    return cls(cls.config_class())


def faults(model, routing):
    """Judged by other evidence than routing uses: PyTorch's names, and the word 'expert'."""
    names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    audit(model, torch.optim.SGD([{"params": group["params"]} for group in routing.param_groups]))
    ends = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    head = model.get_classifier() if hasattr(model, "get_classifier") else None
    head = head or model.get_output_embeddings()
    if head is None:
        yield "the model names no head"
    ends += head if isinstance(head, tuple) else [head] * (head is not None)
    for parameter in (p for module in ends for p in module.parameters() if p.requires_grad):
        if routing[names[id(parameter)]].algorithm == "muon":
            yield f"{names[id(parameter)]} is on Muon"
    for name, parameter in model.named_parameters():
        is_stack = parameter.ndim == 3 and ("expert" in name or "moe" in name)
        if is_stack and len(routing[name].matrices) < len(parameter):
            yield f"{name} is not on Muon, expert by expert"


def outliers(routing):
    rows = routing.to_dict()["rows"]
    inner = sum(r["numel"] for r in rows if r["reason"] not in ("embedding", "output head"))
    if routing.numel["muon"] < LOW_MUON_SHARE * inner:
        yield f"Muon has {routing.numel['muon'] / inner:.0%} of what lies between the ends"
    for row in rows:
        is_large = row["reason"] == "unknown role" and row["numel"] / row["count"] >= LARGE_UNKNOWN
        if is_large or "guess" in row["reason"]:
            yield f"{row['names'][0]}: {row['reason']}, {row['numel']:,} elements"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="model types or timm names; the default is all")
    parser.add_argument("--full-depth", action="store_true", help=f"do not cut to {DEPTH} layers")
    parser.add_argument("--show", action="store_true", help="print every table")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    builders = {
        **{
            n: partial(build_causal_lm, n, arguments.full_depth)
            for n in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        },
        **{name: partial(timm.create_model, name) for name in TIMM_MODELS},
    }
    routed = failed = 0
    names = arguments.names or list(builders)
    for name in names:
        try:
            with torch.device("meta"):
                model = builders.get(name, partial(timm.create_model, name))()
        except Exception as error:
            print(f"{name}: does not build ({type(error).__name__})")
            continue
        routed += 1
        try:
            route(model, per_head=True)
            routing = route(model)
            found, odd = list(faults(model, routing)), list(outliers(routing))
            if arguments.show:
                print(f"{name}\n{routing}")
        except Exception as error:
            found, odd = [repr(error)], []
        failed += bool(found)
        for line in [*(f"FAULT: {fault}" for fault in found), *odd]:
            print(f"{name}: {line}", flush=True)
    print(f"{routed} of {len(names)} built and were routed; {failed} had faults")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
