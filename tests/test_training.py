"""The text, model and loop that `train` and `compare` share."""

import collections
import math
import os
import tracemalloc

import pytest
import torch
from torch import nn

from muon_adamw import route
from muon_adamw.tools.training.devices import to_device
from muon_adamw.tools.training.files import write_atomically
from muon_adamw.tools.training.loop import Trainer
from muon_adamw.tools.training.model import ByteGPT
from muon_adamw.tools.training.text import MIN_BYTES, Text


@pytest.fixture
def text_of(tmp_path):
    def write(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.txt"
        path.write_bytes(content)
        return Text(path)

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_batches_are_the_files_own_bytes(text_of, encoding):
    content = "".join(f"café {n}\r\n" for n in range(500)).encode(encoding)
    inputs, targets = next(text_of(content).batches("train", 0))
    for row, following in zip(inputs.tolist(), targets.tolist(), strict=True):
        assert row[1:] == following[:-1]
        assert bytes([*row, following[-1]]) in content


@pytest.mark.parametrize("size", [MIN_BYTES, 20_000])
def test_splits_do_not_overlap(text_of, size):
    part = size // 20
    text = text_of(b"a" * (18 * part) + b"b" * part + b"c" * part)
    for split, letter in {"train": "a", "validation": "b", "test": "c"}.items():
        for seed in range(50):
            assert torch.cat(next(text.batches(split, seed))).unique().tolist() == [ord(letter)]


def test_a_large_file_is_not_loaded(tmp_path):
    path = tmp_path / "large.txt"
    with path.open("wb") as file:
        file.truncate(2**27)
    tracemalloc.start()
    try:
        text = Text(path)
        assert text.fingerprint
        next(text.batches("train", 0))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert text.size == 2**27
    assert peak < 2**24


def test_one_changed_byte_changes_the_fingerprint_of_a_large_file(tmp_path):
    path = tmp_path / "large.txt"
    with path.open("wb") as file:
        file.truncate(2**27)
        before = Text(path).fingerprint
        assert Text(path).has_fingerprint(before)
        assert Text(path).has_fingerprint("a34df451bfb07efd")  # As version 0.1.0 saved it.
        file.seek(400_001)
        file.write(b"1")
    assert not Text(path).has_fingerprint(before)


def test_the_model_cannot_see_ahead():
    model = ByteGPT(layers=1, width=64)
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 9]]))
    torch.testing.assert_close(first[:2], second[:2])
    assert not torch.allclose(first[2], second[2])


@pytest.mark.parametrize("width", [64, 128])
def test_muon_gets_exactly_the_blocks_matrices(width):
    assert route(ByteGPT(layers=2, width=width)).numel["muon"] == 2 * 12 * width**2


def one_weight_trainer(steps):
    """The batch is the gradient."""
    model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    return Trainer(model, optimizer, lambda model, batch: model.weight.sum() * batch, steps)


def test_the_learning_rate_warms_up_and_falls_and_gradients_are_clipped():
    trainer = one_weight_trainer(20)
    weights = [0.0]
    for _ in range(20):
        trainer.step(-1000.0)
        weights.append(trainer.model.weight.item())
    expected = [1.0, 2.0, *(2 * left / 19 for left in range(18, 0, -1))]
    assert torch.tensor(weights).diff().tolist() == pytest.approx(expected, rel=1e-4)


def test_nonfinite_steps_are_skipped_and_ten_in_a_row_are_divergence():
    trainer = one_weight_trainer(100)
    for batch in [math.inf, 0.0, *[math.nan] * 9]:
        trainer.step(batch)
    assert trainer.model.weight.item() == 0
    assert (trainer.counters.nonfinite_steps, trainer.diverged) == (10, False)
    trainer.step(math.nan)
    assert trainer.diverged


def test_nested_batches_move_to_the_device():
    pair = collections.namedtuple("Pair", "inputs note")
    moved = to_device({"a": [pair(torch.ones(1), "kept")]}, torch.device("meta"))
    assert moved["a"][0].inputs.is_meta
    assert moved["a"][0].note == "kept"


def test_a_write_clears_only_what_killed_writes_of_that_file_left(tmp_path):
    kept = {"run[1].pt", ".run[1].pt.old.7.partial", ".run1.pt.7.partial"}
    for name in [*kept, ".run[1].pt.7.partial"]:
        (tmp_path / name).touch()
    write_atomically(tmp_path / "run[1].pt", b"new")
    assert {path.name for path in tmp_path.iterdir()} == kept


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "file"
    write_atomically(path, b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*file"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
