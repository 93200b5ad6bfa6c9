import pytest
import torch
from runs import assert_same, give_gradients, hybrid, muon, params_of, train

from muon_adamw import MuonAdamW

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


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "relay",
    [
        lambda t: t,
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.repeat_interleave(2, 1)[:, ::2],
        lambda t: t.repeat_interleave(2, 3)[..., ::2],
    ],
    ids=["contiguous", "channels-last", "gaps between runs", "gaps within runs"],
)
def test_masters_of_any_layout_round_as_pytorch_does(backend, dtype, relay):
    # From below the smallest subnormal of float16 to above its largest number.
    precise = torch.randn(50, 41, 3, 3) * torch.logspace(-9, 5, 41).view(41, 1, 1)
    weight = torch.nn.Parameter(relay(precise.to(dtype)))
    group = muon(weight, muon_shape=(50, 369), ns_backend=backend)
    optimizer = train(MuonAdamW([group], lr=0.0, weight_decay=0.0, master_weights=True), [0])
    optimizer.state[weight]["master_weight"].copy_(precise)
    weight.data[7::9, 3] = precise[7::9, 3] = 0.5
    train(optimizer, [1])
    assert_same(optimizer.state[weight]["master_weight"], precise)
    assert_same(weight.detach(), precise.to(dtype))
