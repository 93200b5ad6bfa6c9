"""What QK-Clip adds to training one Llama layer: recording the logits, and rescaling every head."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaModel

from muon_adamw import QKClip, record_logits


def seconds(work: Callable[[], object]) -> float:
    """Wall time, with any accelerator's queue drained at both ends."""

    def now() -> float:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def measure(model: LlamaModel, tokens: torch.Tensor, repeats: int) -> list[float]:
    """Medians of a pass without QK-Clip, of recording in two ways, and of apply().

    Recording is timed alone: the difference between two whole passes is mostly noise.
    """
    batch, length = tokens.shape
    attention, config = model.layers[0].self_attn, model.config
    shape = (2, batch, length, config.num_attention_heads, config.head_dim)
    query, key = torch.randn(shape, device=tokens.device).transpose(2, 3)
    mask = torch.ones(batch, 1, length, length, dtype=torch.bool, device=tokens.device).tril()

    def one_round() -> tuple[float, ...]:
        model.zero_grad()
        plain = seconds(lambda: model(tokens).last_hidden_state.square().mean().backward())
        clip = QKClip(model)
        causal = seconds(lambda: record_logits(attention, query, key, is_causal=True))
        masked = seconds(lambda: record_logits(attention, query, key, attn_mask=mask))
        # Just under the coolest head, so that apply() rescales them all.
        clip.threshold = 0.999 * min(float(heads.min()) for heads in clip.max_logits.values())
        apply = seconds(clip.apply)
        clip.remove()
        return plain, causal, masked, apply

    one_round()
    rounds = [one_round() for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 1024, 2048])
    parser.add_argument("--tokens", type=int, default=2048, help="tokens in a batch")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=768,
        intermediate_size=2048,
        num_attention_heads=12,
        num_hidden_layers=1,
        use_cache=False,
    )
    model = LlamaModel(config).to(options.device).train()
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    print(
        "| Batch | Forward and backward | Recording, causal | Recording, with a mask | `apply()` |"
    )
    print("|---|---|---|---|---|")
    for length in options.lengths:
        batch = max(1, options.tokens // length)
        tokens = torch.randint(config.vocab_size, (batch, length), device=options.device)
        plain, *added = measure(model, tokens, options.repeats)
        cells = " | ".join(f"{cost * 1e3:.1f} ms ({cost / plain:.1%})" for cost in added)
        print(f"| {batch} × {length} | {plain * 1e3:.0f} ms | {cells} |")


if __name__ == "__main__":
    main()
