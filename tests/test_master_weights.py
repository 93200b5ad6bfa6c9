import pytest
import torch
from runs import assert_same, give_gradients, hybrid, params_of, train

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_parameters_train_as_float32_ones_would(backend, dtype):
    half = hybrid(dtype, master_weights=True, ns_backend=backend, lr=2e-5)
    full = hybrid(ns_backend=backend, lr=2e-5)
    pairs = list(zip(params_of(half), params_of(full), strict=True))
    for narrow, wide in pairs:
        wide.data = narrow.data.float()
    for _ in range(100):
        give_gradients(half)
        for narrow, wide in pairs:
            narrow.grad *= 1e-4  # Its square is zero in float16.
            wide.grad = narrow.grad.float()
        half.step()
        full.step()
    for narrow, wide in pairs:
        assert {tensor.dtype for tensor in half.state[narrow].values()} == {torch.float32}
        assert_same(half.state[narrow]["master_weight"], wide.detach())
        assert_same(narrow.detach(), wide.detach().to(dtype))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_write_between_steps_is_respected_entry_by_entry(backend, dtype):
    optimizer = train(hybrid(dtype, master_weights=True, ns_backend=backend), [0])
    expected = []
    for p in params_of(optimizer):
        p.data[0] = 64.0
        expected.append(optimizer.state[p]["master_weight"].clone())
        expected[-1][0] = 64.0
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    train(optimizer, [1])
    assert_same([optimizer.state[p]["master_weight"] for p in params_of(optimizer)], expected)


def test_a_checkpoint_moves_between_half_and_full_precision():
    half, full = train(hybrid(torch.bfloat16, master_weights=True), [0]), train(hybrid(), [0])
    from_half, from_full = half.state_dict(), full.state_dict()
    half.load_state_dict(from_full)
    full.load_state_dict(from_half)
    assert all("master_weight" in state for state in train(half, [1]).state.values())
    assert not any("master_weight" in state for state in train(full, [1]).state.values())
