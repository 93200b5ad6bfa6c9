"""What importing the package costs: each name loads only what it needs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import muon_adamw


def packages_loaded_by(program, after=""):
    script = f"""
import sys
{after}
before = set(sys.modules)
{program}
print(*set(sys.modules) - before)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    names = set(done.stdout.splitlines()[-1].split())
    return {name for name in names if name.partition(".")[0] not in sys.stdlib_module_names}


def test_help_needs_no_other_package():
    program = """
import contextlib, runpy
for command in [], ["train"], ["compare"], ["audit"], ["benchmark"]:
    sys.argv[1:] = [*command, "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("muon_adamw", run_name="__main__")
"""
    loaded = packages_loaded_by(program)
    assert "muon_adamw.tools.cli.parser" in loaded
    assert {name.partition(".")[0] for name in loaded} == {"muon_adamw"}


def test_the_optimizers_load_nothing_that_torch_has_not():
    program = "from muon_adamw import AutoMuonAdamW, MuonAdamW, route, zeropower_via_newton_schulz"
    loaded = packages_loaded_by(program, after="import torch")
    assert "muon_adamw.optimizer" in loaded
    assert [name for name in loaded if not name.startswith("muon_adamw")] == []
    assert "muon_adamw.tools" not in loaded


def test_type_checkers_see_the_names_that_exist():
    nodes = ast.walk(ast.parse(Path(muon_adamw.__file__).read_text("utf-8")))
    declared = {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname}
    assert declared == set(muon_adamw.__all__) <= set(dir(muon_adamw))
    assert all(hasattr(muon_adamw, name) for name in declared)


def test_a_submodule_is_an_attribute(monkeypatch):
    monkeypatch.delitem(vars(muon_adamw), "qk_clip", raising=False)
    assert muon_adamw.qk_clip.HeadRows.__name__ == "HeadRows"
    with pytest.raises(AttributeError, match="no attribute 'Muon'"):
        muon_adamw.Muon  # noqa: B018
