"""The manual's self-contained snippets run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

from muon_adamw import MuonAdamW

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_snippets(page, **names):
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(snippet, names)
    return names


def test_the_readmes_line_trains_a_model():
    layers = torch.nn.Embedding(9, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 9)
    model, tokens = torch.nn.Sequential(*layers), torch.arange(9)
    optimizer, losses = run_snippets("README.md", model=model)["optimizer"], []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(tokens), tokens))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert "momentum_buffer" in optimizer.state[layers[1].weight]


def test_the_reference_pages_snippets_run():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    assert run_snippets("docs/auto.md", model=model)["optimizer"].routing.numel["muon"] == 16
    assert run_snippets("docs/numerics.md")["result"].shape == (8, 64, 256)
    optimizer = run_snippets("docs/options.md")["optimizer"]
    assert isinstance(optimizer, MuonAdamW)
    manual = (ROOT / "docs/options.md").read_text("utf-8")
    assert [name for name in optimizer.defaults if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
