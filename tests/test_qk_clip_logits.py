"""The chunked search for the largest logits, against the whole attention matrix."""

import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

from muon_adamw.qk_clip import logits

LIMITS = st.none() | st.integers(-3, 12)


def largest(query, key, scale=1.0, mask=None, documents=None, before=None, after=None):
    found = torch.full((query.shape[1],), -math.inf)
    logits.update_max_logits(found, query, key, scale, mask, documents, before, after)
    return found


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    sizes=st.tuples(*[st.integers(1, 3)] * 3, st.integers(1, 13), st.integers(1, 13)),
    block=st.tuples(st.integers(1, 6), st.integers(1, 400)),
    mask_axes=st.none() | st.tuples(*[st.booleans()] * 4),
    hidden=st.sampled_from([False, -math.inf, -1e4, torch.finfo().min]),
    packed=st.booleans(),
    before=LIMITS,
    after=LIMITS,
)
def test_any_blocking_finds_the_largest_allowed_logit(
    sizes, block, mask_axes, hidden, packed, before, after
):
    torch.manual_seed(0)
    batch, key_heads, group, queries, keys = sizes
    query = torch.randn(batch, key_heads * group, queries, 4)
    key = torch.randn(batch, key_heads, keys, 4)
    whole = 0.3 * query.double() @ key.double().repeat_interleave(group, dim=1).mT
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    allowed = (ahead >= (-99 if before is None else -before)) & (
        ahead <= (99 if after is None else after)
    )
    mask = documents = None
    if mask_axes is not None:
        mask = (
            torch.rand([n if full else 1 for n, full in zip(whole.shape, mask_axes, strict=True)])
            < 0.7
        )
        allowed = allowed & mask
        mask = mask if hidden is False else torch.where(mask, -2.0, hidden)
    if packed and queries == keys:
        documents = torch.randint(2, (batch, keys))
        allowed = allowed & (documents[:, :, None] == documents[:, None, :])[:, None]
    with patch.object(logits, "_CPU_BLOCK", block):
        found = largest(query, key, 0.3, mask, documents, before, after)
    torch.testing.assert_close(found, whole.where(allowed, -math.inf).amax((0, 2, 3)).float())


def test_no_allocation_comes_near_one_attention_matrix():
    query = torch.randn(1, 2, 4096, 2)
    with profile(profile_memory=True) as run:
        largest(query, query, after=0)
    biggest = max(event.self_cpu_memory_usage for event in run.events())
    assert 0 < biggest <= 4096 * 4096 * 4 / 32


def test_half_precision_and_autocast_lose_nothing():
    query = torch.full((1, 1, 2, 4), 301.0, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        assert largest(query, query).item() == 4 * 301.0**2


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_head_that_overflowed_records_nothing(bad):
    query = torch.ones(1, 2, 3, 4)
    query[0, 0, 1, 0] = bad
    assert largest(query, torch.ones_like(query)).tolist() == [-math.inf, 4.0]
