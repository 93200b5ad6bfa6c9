"""A small model on QK-Clip's explicit interface, and an independent way to see any logits."""

import math

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from muon_adamw import QKClip, QKLayout, record_logits

HEADS, HEAD_DIM, VOCABULARY = 3, 5, 17
WIDTH = HEADS * HEAD_DIM


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        record_logits(self, query, key, is_causal=True)
        future = torch.full((x.shape[1],) * 2, -math.inf, dtype=query.dtype).triu(1)
        weights = torch.softmax(query @ key.mT / math.sqrt(HEAD_DIM) + future, dim=-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))

    def layout(self):
        return QKLayout.fused(self.qkv, heads=HEADS, head_dim=HEAD_DIM)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.attention = Attention()

    def forward(self, x):
        return x + self.attention(self.norm(x))


class TinyModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        """The loss of predicting each next token."""
        scores = self.head(self.blocks(self.embedding(tokens[:, :-1])))
        return nn.functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())


def clip_of(model, threshold=0.3, **options):
    return QKClip(model, threshold, layouts={Attention: Attention.layout}, **options)


def tokens(seed, batch=2, length=9):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (batch, length), generator=generator)


def stacked(clip):
    return torch.stack(list(clip.max_logits.values()))


class _SoftmaxInputs(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.largest = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "softmax" and args[0].ndim == 4:
            self.largest.append(args[0].amax(dim=(0, 2, 3)))
        return function(*args, **(kwargs or {}))


def softmax_maxima(function, *args, **kwargs):
    """(layers, heads): the largest input of each attention softmax that the call runs."""
    with torch.no_grad(), _SoftmaxInputs() as seen:
        function(*args, **kwargs)
    return torch.stack(seen.largest)
