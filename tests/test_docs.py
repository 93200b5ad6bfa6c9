"""The manual's Python examples run, its links lead somewhere, and its reference is complete."""

import re
import textwrap
from pathlib import Path

import manual_settings
import pytest
import torch

import muon_adamw
from muon_adamw.optimizer.keywords import GroupOptions

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^ *```py(?:thon)?\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / page).read_text("utf-8")


def examples(page):
    """Compiled so that a traceback points at the page's own line."""
    text = read(page)
    for match in EXAMPLE.finditer(text):
        padding = "\n" * text.count("\n", 0, match.start(1))
        yield compile(padding + textwrap.dedent(match[1]), str(ROOT / page), "exec")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(read(p))], ids=lambda p: p.name
)
def test_every_example_runs(page, request, tmp_path, monkeypatch):
    """In order and in one namespace, as a reader would run them."""
    monkeypatch.chdir(tmp_path)
    names = manual_settings.every_page()
    if setting := manual_settings.BY_PAGE.get(page.name):
        names |= setting(request.getfixturevalue)
    for example in examples(page):
        exec(example, names)


def test_the_readmes_first_example_trains_a_model():
    layers = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 9)
    model, tokens = torch.nn.Sequential(*layers), torch.arange(9)
    exec(next(examples("README.md")), names := {"model": model})
    optimizer, losses = names["optimizer"], []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(tokens), tokens))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert "momentum_buffer" in optimizer.state[layers[1].weight]


def test_the_reference_pages_first_examples_give_what_they_say():
    def run(page, **names):
        exec(next(examples(f"docs/{page}.md")), names)
        return names

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    assert run("auto", model=model)["optimizer"].routing.numel["muon"] == 16
    assert run("numerics")["result"].shape == (8, 64, 256)
    optimizer = run("options")["optimizer"]
    assert isinstance(optimizer, muon_adamw.MuonAdamW)
    assert [name for name in optimizer.defaults if f"`{name}`" not in read("docs/options.md")] == []


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: muon_adamw\.(\w+)$", read("docs/api.md"), re.MULTILINE)
    assert {"__version__", *listed} == set(muon_adamw.__all__)


def test_the_docstring_gives_every_options_default():
    text = " ".join(muon_adamw.MuonAdamW.__doc__.split())
    value = r"\(.*?\)|\S+?(?=[.,](?: |$))"
    defaults = muon_adamw.MuonAdamW([{"params": [torch.ones(1)], "algorithm": "adamw"}]).defaults
    for name in ("lr", *GroupOptions.__annotations__):
        stated = re.search(rf" {name}: .*?Default: ({value})", text)[1]
        assert eval(stated) == defaults.get(f"muon_{name}", defaults.get(name)), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", read(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []
