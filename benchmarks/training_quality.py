"""Does the native back end train as well as the float32 plain loop?

Trains the model of `muon-adamw train` with each, from the same weights and on the same batches.
The exit status is 1 if the native back end is worse by more than the spread of seeds.
"""

import argparse
import itertools
import sys
from typing import Any

import torch

from muon_adamw import MuonAdamW
from muon_adamw.tools.comparison.summary import MeanStd
from muon_adamw.tools.training.config import RunConfig
from muon_adamw.tools.training.loop import Trainer
from muon_adamw.tools.training.model import ByteGPT, next_byte_loss
from muon_adamw.tools.training.text import Text

NATIVE = {"ns_backend": "native"}
PLAIN = {"ns_backend": "plain", "ns_dtype": torch.float32}
TEST_BATCHES = 64


def final_loss(text: Text, options: dict[str, Any], seed: int, steps: int) -> float:
    torch.manual_seed(seed)
    model = ByteGPT()
    optimizer = MuonAdamW.from_model(model, lr=RunConfig.lr, **options)
    trainer = Trainer(model, optimizer, next_byte_loss, steps)
    for batch in itertools.islice(text.batches("train", seed), steps):
        trainer.step(batch)
    return trainer.evaluate(itertools.islice(text.batches("test", 0), TEST_BATCHES))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.seeds < 2:
        parser.error("a spread needs at least one step and two seeds")

    text = Text()
    print(f"Test loss in nats per byte after {arguments.steps} steps\n")
    print("| Seed | Native | Plain loop, float32 | Difference |\n|---|---|---|---|")
    rows = []
    for seed in range(1, arguments.seeds + 1):
        ours, theirs = (final_loss(text, side, seed, arguments.steps) for side in (NATIVE, PLAIN))
        rows.append((ours, theirs, ours - theirs))
        print(f"| {seed} | {ours:.4f} | {theirs:.4f} | {ours - theirs:+.4f} |", flush=True)
    native, plain, difference = (MeanStd.of(column) for column in zip(*rows, strict=True))
    print(f"| Mean | {native:.4f} | {plain:.4f} | {difference:.4f} |\n")
    differs = native.differs_from(plain)
    print(f"The difference is {'beyond' if differs else 'within'} the spread of seeds.")
    return int(differs and native.mean > plain.mean)


if __name__ == "__main__":
    sys.exit(main())
