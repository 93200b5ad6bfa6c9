import pytest
import torch
from runs import assert_same, give_gradients, hybrid, params_of, snapshot, train

from muon_adamw import NonFiniteGradientError

NAN, INF = float("nan"), float("inf")


def spoil(optimizer, at=0, value=NAN):
    give_gradients(optimizer, 9)
    params_of(optimizer)[at].grad.view(-1)[-1] = value


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    ("at", "name", "value"),
    [(1, "tall", NAN), (1, "tall", -INF), (1, "tall", 3e38), (4, "bias", NAN), (4, "bias", 2e19)],
)
def test_the_whole_step_is_skipped_counted_and_named(backend, at, name, value, steps_before):
    optimizer, clean = (train(hybrid(ns_backend=backend), range(steps_before)) for _ in range(2))
    spoil(optimizer, at, value)
    with pytest.warns(RuntimeWarning, match=f"parameter '{name}'"):
        optimizer.step()
    assert_same(snapshot(optimizer), snapshot(clean))
    report = optimizer.report()
    assert report.skipped_steps == 1
    assert [(g.steps, g.nonfinite) for g in report.groups] == [
        (steps_before, at < 3),
        (steps_before, at >= 3),
    ]
    assert_same(snapshot(train(optimizer, [5])), snapshot(train(clean, [5])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_nan_is_found_in_every_type_and_only_within_the_view(dtype):
    optimizer = hybrid(dtype, master_weights=True, on_nonfinite="raise")
    give_gradients(optimizer)
    wide = params_of(optimizer)[0]
    store = torch.full((12, 81), NAN, dtype=dtype)
    wide.grad = store[:, 1::2].copy_(wide.grad)
    optimizer.step()
    store[11, 79] = NAN
    with pytest.raises(NonFiniteGradientError, match="'wide'"):
        optimizer.step()


def test_the_largest_accepted_gradient_never_overflows_the_state(backend):
    optimizer = hybrid(ns_backend=backend, on_nonfinite="raise")
    for at, p in enumerate(params_of(optimizer)):
        p.grad = torch.full_like(p, 8e36 if at < 3 else 1.8e19)
    for _ in range(200):
        optimizer.step()
    weights, state = snapshot(optimizer)
    assert all(
        t.isfinite().all() for t in weights + [t for s in state.values() for t in s.values()]
    )


@pytest.mark.filterwarnings("ignore:MuonAdamW skipped")
def test_the_fiftieth_skip_in_a_row_raises(device):
    optimizer = hybrid()
    for _ in range(2):
        train(optimizer, [0])
        spoil(optimizer)
        for _ in range(49):
            optimizer.step()
    with pytest.raises(NonFiniteGradientError, match="50 steps in a row"):
        optimizer.step()
    assert optimizer.skipped_steps == 99


def test_raise_changes_nothing_and_ignore_does_not_hide_the_nan(backend):
    strict, lax = (
        hybrid(ns_backend=backend, on_nonfinite=policy) for policy in ("raise", "ignore")
    )
    before = snapshot(strict)
    spoil(strict)
    with pytest.raises(NonFiniteGradientError, match="'wide'"):
        strict.step()
    assert_same(snapshot(strict), before)
    spoil(lax)
    lax.step()
    assert [bool(p.isnan().any()) for p in params_of(lax)] == [True, False, False, False, False]


def test_an_overflow_on_one_side_under_grad_scaler_skips_both(device):
    optimizer, scaler = hybrid(), torch.amp.GradScaler(device.type, init_scale=4.0)
    before = snapshot(optimizer)
    for overflow in (INF, 1.0):
        optimizer.zero_grad()
        *others, bias = params_of(optimizer)
        scaler.scale(sum(p.square().sum() for p in others) + overflow * bias.sum()).backward()
        assert_same(snapshot(optimizer), before)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0
    torch.testing.assert_close(optimizer.state[others[0]]["momentum_buffer"], 2 * before[0][0])
