"""`muon-adamw train`, on a smaller model than it really uses."""

import os
import re
import shutil
import signal
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch

from muon_adamw.tools.cli import main, train
from muon_adamw.tools.training.loop import Trainer
from muon_adamw.tools.training.model import ByteGPT

RELEASED = Path(__file__).parent / "fixtures" / "train-0.1.0.pt"
WORDS = "So many words. " * 100


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "ByteGPT", partial(ByteGPT, layers=1, width=32))

    def run(arguments):
        status = main(["train", *arguments.split()])
        return status, "".join(capsys.readouterr())

    return run


def before_step(monkeypatch, number, action):
    step = Trainer.step

    def interrupted(trainer, batch):
        if trainer.counters.steps + 1 == number:
            monkeypatch.setattr(Trainer, "step", step)
            action()
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", interrupted)


def assert_same_weights(first, second):
    weights = (torch.load(path, weights_only=True)["trainer"]["model"] for path in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_demo_learns_natively_and_leaves_no_files(command, tmp_path):
    status, output = command("--steps 30")
    assert status == 0
    after, before = map(
        float, re.search(r"loss +(\S+) nats per byte \(from (\S+)\)", output).groups()
    )
    assert after < 3.5 < 5 < before
    assert re.search(r"optimizer step +[\d.]+ ms", output)
    assert re.search(r"back end +native", output)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_to_the_same_bits(command, monkeypatch, stop):
    options = "--steps 8 --lr 0.02 --seed 5"
    command(f"{options} --checkpoint whole.pt")
    before_step(monkeypatch, 3, lambda: signal.raise_signal(stop))
    status, output = command(f"{options} --checkpoint parts.pt")
    assert status == 130
    assert "after step 3. Continue with --resume parts.pt" in output
    assert command("--resume parts.pt")[0] == 0
    assert_same_weights("whole.pt", "parts.pt")


def test_a_crashed_run_resumes_from_its_last_save(command, monkeypatch):
    command("--steps 8 --checkpoint whole.pt")
    before_step(monkeypatch, 6, lambda: 1 / 0)
    assert command("--steps 8 --save-every 2 --checkpoint parts.pt")[0] == 1
    assert "Resuming after step 4 of 8" in command("--checkpoint parts.pt --resume")[1]
    assert_same_weights("whole.pt", "parts.pt")


def test_a_checkpoint_of_the_first_release_continues(command):
    Path("text.txt").write_text(WORDS)
    shutil.copy(RELEASED, "run.pt")
    status, output = command("--resume run.pt")
    assert status == 0
    assert "Resuming after step 2 of 4" in output
    # What that release printed for an unbroken run.
    assert float(re.search(r"loss +(\S+) nats", output)[1]) == pytest.approx(4.0376, abs=2e-3)


def test_a_checkpoint_with_a_flipped_bit_is_refused_and_kept(command):
    Path("text.txt").write_text(WORDS)
    with zipfile.ZipFile(RELEASED) as archive:
        largest = sorted(archive.infolist(), key=lambda entry: -entry.file_size)[:8]
    for entry in largest:
        damaged = bytearray(RELEASED.read_bytes())
        damaged[entry.header_offset + entry.file_size // 2] ^= 1
        Path("run.pt").write_bytes(damaged)
        status, output = command("--resume run.pt")
        assert (status, "run.pt is damaged" in output) == (1, True)
        assert Path("run.pt").read_bytes() == damaged


@pytest.mark.parametrize("rewritten", ["", WORDS.upper(), WORDS * 2], ids=len)
def test_a_text_rewritten_during_a_run_stops_it_with_nothing_lost(command, monkeypatch, rewritten):
    text = Path("text.txt")
    text.write_text(WORDS)
    os.utime(text, (0, 0))  # A file system's clock may be too coarse for so quick a test.
    options = "--text text.txt --steps 4"
    command(f"{options} --checkpoint whole.pt")
    before_step(monkeypatch, 2, lambda: text.write_text(rewritten))
    status, output = command(f"{options} --checkpoint parts.pt")
    assert (status, "text.txt was modified during the run" in output) == (1, True)
    assert command("--resume parts.pt")[0] == 1
    text.write_text(WORDS)
    assert "Resuming after step 2 of 4" in command("--resume parts.pt")[1]
    assert_same_weights("whole.pt", "parts.pt")


def test_a_finished_run_can_be_lengthened(command):
    command("--steps 2 --checkpoint run.pt")
    assert command("--resume run.pt")[0] == 0
    assert "Resuming after step 2 of 3" in command("--resume run.pt --steps 3")[1]


def test_a_refusal_names_its_cause_and_keeps_the_checkpoint(command):
    Path("one.txt").write_text("one " * 500)
    Path("two.txt").write_text("two " * 500)
    Path("short.txt").write_text("short")
    Path("empty.txt").touch()
    torch.save({"model": {}}, "foreign.pt")
    command("--text one.txt --steps 2 --checkpoint run.pt")
    saved = Path("run.pt").read_bytes()
    Path("cut.pt").write_bytes(saved[: len(saved) // 2])
    for arguments, cause in {
        "--text empty.txt": "is empty",
        "--text short.txt": "too short (5 bytes); give a text of at least 1,300",
        "--text .": "folder",
        "--device abacus": "'abacus' is not available",
        "--checkpoint run.pt": "already exists",
        "--checkpoint nowhere/run.pt": "nowhere/run.pt: No such file",
        "--resume": "needs a file",
        "--resume missing.pt": "missing.pt: No such file",
        "--resume cut.pt": "damaged",
        "--resume one.txt": "not a checkpoint",
        "--resume foreign.pt": "not a checkpoint",
        "--resume run.pt --text two.txt": "not trained on two.txt",
        "--resume run.pt --lr 0.5": "has --lr 0.01",
        "--resume run.pt --steps 1": "at step 2",
    }.items():
        status, output = command(arguments)
        assert (status, output.count("\n")) == (1, 1), output
        assert cause in output
    assert Path("run.pt").read_bytes() == saved


@pytest.mark.parametrize("steps", [2, 30])
def test_divergence_is_an_error(command, steps):
    status, output = command(f"--steps {steps} --lr 1e30")
    assert status == 1
    assert "smaller --lr" in output


@pytest.mark.parametrize("arguments", ["--steps 0", "--steps 1.5", "--lr nan", "--seed -1"])
def test_numbers_out_of_range_are_refused(command, capsys, arguments):
    with pytest.raises(SystemExit):
        command(arguments)
    assert "at least" in capsys.readouterr().err
