"""Fine-tunes a pretrained language model, in the precision that it loads in, on one sentence.

python examples/fine_tune.py HuggingFaceTB/SmolLM2-135M
"""

import argparse

from toy_task import show
from transformers import AutoModelForCausalLM, AutoTokenizer

from muon_adamw import MuonAdamW

TEXT = "Muon orthogonalises the momentum of hidden matrices, and AdamW updates the rest."


def train(name: str, steps: int) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(name)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    optimizer = MuonAdamW.from_model(model, lr=1e-4)  # Half precision gets master weights.
    print(f"{name} in {model.dtype}")

    losses = []
    for _ in range(steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tunes a pretrained language model.")
    parser.add_argument("name", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=5)
    show(train(**vars(parser.parse_args())))
