"""Real gradients, and matrices that are hard for low-precision Newton-Schulz."""

import functools
import pydoc_data.topics
import random

import torch

from muon_adamw.tools.training.model import ByteGPT, next_byte_loss


def with_spectrum(singular_values, columns):
    rows = len(singular_values)
    left = torch.linalg.qr(torch.randn(rows, rows)).Q
    right = torch.linalg.qr(torch.randn(columns, rows)).Q
    return left * singular_values @ right.T


def hard_matrices(rows, columns):
    torch.manual_seed(rows + columns)
    noise, ones = torch.randn(rows, columns), torch.ones(rows, columns)
    matrices = {
        "gaussian": noise,
        "constant": ones,
        "almost constant": ones + noise / 100,
        "counting": torch.arange(rows * columns).view(rows, columns).float(),
        "identity": torch.eye(rows, columns),
        "signs": noise.sign(),
        "sparse": noise * (torch.rand(rows, columns) < 0.01),
        "far below eps": 1e-12 * noise,
        "near eps": 1e-7 * noise / noise.norm(),
        "power law": with_spectrum(1 / torch.arange(1.0, rows + 1), columns),
        "six decades": with_spectrum(torch.logspace(0, -6, rows), columns),
    }
    for rank in (1, 8, 32):
        matrices[f"rank {rank}"] = torch.randn(rows, rank) @ torch.randn(rank, columns)
    # Just enough directions to skip the restart, beside one that dwarfs them and a null space.
    cliff = torch.zeros(rows)
    cliff[:45], cliff[0] = 0.02, 1
    matrices["cliff"] = with_spectrum(cliff, columns)
    spikes = {"row": (3, slice(None), 3e3), "column": (slice(None), 3, 3e3), "entry": (3, 3, 3e4)}
    for name, (row, column, size) in spikes.items():
        matrices[f"huge {name}"] = noise.clone()
        matrices[f"huge {name}"][row, column] *= size
    matrices["two levels"] = ones.clone()
    matrices["two levels"][: rows // 3, : columns // 2] = 3
    return matrices


def _repeats(count, draw):
    """How many of `count` lines are distinct, which one each line copies, and with what factor."""
    few, some = draw.randint(1, 3), round(count ** draw.random())
    most = max(1, round(count * draw.uniform(0.2, 0.9)))
    distinct = draw.choice([count, count, few, some, most, count // 2])
    at = torch.arange(count)
    order = draw.choice([at % distinct, at * distinct // count, torch.randint(distinct, (count,))])
    ones, signs = torch.ones(count), torch.randn(count).sign()
    octaves, gaps = 2.0 ** torch.randint(3, (count,)), (at == 0) | (torch.rand(count) < 0.5)
    factors = draw.choice([*4 * [ones], signs, signs * octaves, gaps, torch.randn(count)])
    return distinct, at if distinct == count else order, factors


def _distinct_entries(rows, columns, draw):
    noise, side = torch.randn(rows, columns), min(rows, columns)
    rank, places = round(side ** draw.random()), torch.arange(1.0, rows + 1).unsqueeze(1)
    return draw.choice(
        [
            noise,
            noise.sign(),
            noise.round(),
            1 + noise / 100 ** draw.random(),
            torch.eye(rows, columns),
            torch.randn(rows, rank) @ torch.randn(rank, columns),
            noise * places ** -draw.uniform(0, 2),
            noise * torch.where(places <= draw.randint(1, 3), 2 * 100 ** draw.random(), 1),
            (torch.randn(rows, rows) * places.T ** -draw.uniform(0, 2)) @ noise,
        ]
    )


def correlated_matrix(seed, longest_side):
    """A matrix whose rows or columns repeat, exactly or nearly, so that its rounding errors do too.

    Constant matrices, sign patterns and low rank are among them.
    """
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows = round(4 * (longest_side / 4) ** draw.random())
    columns = round(rows * draw.choice([1, 1.1, 2, 4]))
    height, down, row_factors = _repeats(rows, draw)
    width, across, column_factors = _repeats(columns, draw)
    matrix = _distinct_entries(height, width, draw)[down][:, across]
    matrix = matrix * row_factors.unsqueeze(1) * column_factors
    matrix = matrix if matrix.any() else matrix + 1
    jitter = draw.choice([0, 10 ** -draw.uniform(1, 6)]) * matrix.square().mean().sqrt()
    matrix = matrix + jitter * torch.randn(rows, columns)
    return matrix.T.contiguous() if draw.random() < 0.3 else matrix


def _page_of_text():
    return pydoc_data.topics.topics["specialnames"][:8000]


@functools.cache
def demo_gradients():
    """Those of the 18 hidden matrices of the model that `muon-adamw train` starts from."""
    torch.manual_seed(0)
    model = ByteGPT()
    text = torch.tensor(list(_page_of_text().encode()[: 32 * 65])).view(32, 65)
    next_byte_loss(model, (text[:, :-1], text[:, 1:])).backward()
    return {name: p.grad for name, p in model.blocks.named_parameters() if p.ndim == 2}


def distilgpt2_layers():
    """Pretrained distilgpt2's layers, after a backward pass on a page of Python's manual."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = _page_of_text()
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    tokens = tokens[0, :1024].view(4, 256)
    model(tokens, labels=tokens).loss.backward()
    return model.transformer.h
