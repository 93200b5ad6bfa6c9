"""Real gradients, and matrices that are hard for low-precision Newton-Schulz."""

import pydoc_data.topics

import torch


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


def distilgpt2_layers():
    """Pretrained distilgpt2's layers, after a backward pass on a page of Python's manual."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = pydoc_data.topics.topics["specialnames"][:8000]
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    tokens = tokens[0, :1024].view(4, 256)
    model(tokens, labels=tokens).loss.backward()
    return model.transformer.h
