"""The command's frame: errors, and loading a user's function."""

import subprocess
import sys

import pytest

from muon_adamw.tools.cli import main
from muon_adamw.tools.cli.errors import describe
from muon_adamw.tools.cli.loader import load_function
from muon_adamw.tools.cli.parser import build_parser


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_failure_is_one_line_and_a_status():
    command = [sys.executable, "-m", "muon_adamw", "train", "--text", "missing.txt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("muon-adamw: error: ")
    assert done.stderr.endswith("missing.txt: No such file or directory\n")
    assert done.stderr.count("\n") == 1


def test_no_arguments_list_the_commands(capsys):
    assert main([]) == 0
    assert {"train", "compare"} <= set(capsys.readouterr().out.split())


def test_traceback_lets_the_error_through():
    with pytest.raises(FileNotFoundError):
        main(["train", "--text", "missing.txt", "--traceback"])


def test_a_message_cannot_drive_the_terminal():
    assert describe(ValueError("naïve\x1b[2J\r")) == "naïve\\x1b[2J\\r"


def test_a_function_is_found_in_the_current_folder(tmp_path):
    (tmp_path / "nearby_module.py").write_text("def answer(): return 42")
    assert load_function("nearby_module:answer")() == 42


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("math", "package.module:function"),
        ("some/file.py:build", "package.module:function"),
        ("model.py:build", "model:build"),
        ("no_such_module:build", "No module named 'no_such_module'"),
        ("math:build", "no attribute 'build'"),
        ("math:pi", "float"),
    ],
)
def test_a_bad_target_is_explained(target, message):
    with pytest.raises(ValueError, match=message):
        load_function(target)


def test_an_option_may_be_written_as_in_python():
    given = ["state_dtype=torch.int8", "ns_dtype=float32", "betas=(0.9, 0.99)"]
    arguments = build_parser().parse_args(["compare", *(f"--option={each}" for each in given)])
    assert [value for _, value in arguments.option] == ["int8", "float32", (0.9, 0.99)]
