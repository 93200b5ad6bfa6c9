"""The native kernels' rounding, and their three parts of a sharded step on compact state."""

import pytest
import torch
from runs import adamw, assert_same, give_gradients, muon, parameter, snapshot, train
from stored import STORAGES, moment, weight

from muon_adamw import MuonAdamW, _core


def views(*tensors):
    return _core.Tensors(list(tensors), "tensor", str)


def run(*jobs):
    _core.Cpu().prepare(list(jobs), False, 2).run()


@pytest.mark.parametrize("storage", STORAGES)
def test_blocks_of_rows_take_the_whole_steps_bits(storage):
    def build():
        torch.manual_seed(0)
        group = muon(parameter(40, 150, dtype=torch.bfloat16), lr=0.1)
        return train(MuonAdamW([group], **STORAGES[storage]), [0])

    whole, parts = train(build(), [1]), build()
    give_gradients(parts, 1)
    (p,), rows = parts.param_groups[0]["params"], [slice(0, 13), slice(13, 40)]
    options = _core.Options(STORAGES[storage] | {"algorithm": "muon", "lr": 0.1})
    direction, update = torch.empty(2, *p.shape)

    def cut(tensor):
        return views(*(tensor.detach()[each] if tensor.ndim else tensor for each in rows))

    state = {name: cut(tensor) for name, tensor in parts.state[p].items()}, [0, 13 * 150]
    run(_core.Jobs.accumulate(options, "bfloat16", cut(p.grad), cut(direction), *state))
    run(_core.Jobs.orthogonalize(options, views(direction), views(update), {}))
    run(_core.Jobs.apply(options, cut(update), cut(p), *state))

    (q,) = whole.param_groups[0]["params"]
    assert_same(moment(parts.state[p], _core.MOMENTUM), moment(whole.state[q], _core.MOMENTUM))
    # The whole step scales its update later, so a float32 bit can differ and tip a rounding.
    errors = (weight(p, parts.state[p]) - weight(q, whole.state[q])).abs()
    assert (errors > 1e-6).float().mean() < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [-3e-7, 5e-5, 1.0, -700.0])
def test_stochastic_weights_are_a_neighbour_and_right_on_average(dtype, size):
    p = torch.nn.Parameter(torch.full((200, 500), size, dtype=dtype))
    exact, p.grad = p[0, 0].item() * (1 - 0.1234), torch.zeros_like(p)
    MuonAdamW([adamw(p)], lr=1.0, weight_decay=0.1234, master_weights="stochastic").step()
    low, high = p.unique()
    assert low.item() < exact < high.item() == torch.nextafter(low, high).item()
    share = (exact - low.item()) / (high.item() - low.item())
    assert (p == high).double().mean() == pytest.approx(share, abs=0.005)


def test_codes_are_right_on_average_and_no_second_moment_is_lost():
    p = parameter(20_000, 32)
    row = torch.logspace(0, -7, 32) * torch.tensor([1, -1]).repeat(16)
    p.grad = row.expand_as(p)
    optimizer = MuonAdamW([adamw(p)], betas=(0.0, 0.0), state_dtype=torch.int8)
    optimizer.step()
    first, second = (moment(optimizer.state[p], name) for name in ("exp_avg", "exp_avg_sq"))
    # The codes of the second moment are unbiased from 4 on, which are those of 17 columns.
    for found, expected in [(first, row), (second[:, :17], row[:17] ** 2)]:
        standard_error = (found.amax(0) - found.amin(0)) / 2 / len(found) ** 0.5
        assert ((found.mean(0) - expected).abs() < 4 * standard_error + 1e-6 * expected.abs()).all()
    assert (second > 0).all()


@pytest.mark.parametrize("storage", STORAGES)
def test_an_unchecked_nan_stays_a_nan(storage):
    p = parameter(64, 64, dtype=torch.bfloat16)
    p.grad = torch.ones_like(p)
    p.grad.view(torch.int16)[3, 5] = 0x7FFF
    optimizer = MuonAdamW([adamw(p)], on_nonfinite="ignore", **STORAGES[storage])
    optimizer.step()
    assert p.isnan().nonzero().tolist() == [[3, 5]]
    assert moment(optimizer.state[p], "exp_avg")[3, 5].isnan()


@pytest.mark.parametrize("name", ["exp_avg_sq_codes", "exp_avg_scales", "master_remainder", "step"])
def test_state_of_another_type_or_shape_is_refused_before_any_write(name):
    p = parameter(64, 64, dtype=torch.bfloat16)
    optimizer = train(MuonAdamW([adamw(p)], **STORAGES["int8-remainder"]), [0])
    good = optimizer.state[p][name]
    for bad in (good.double(), good.flatten()[:1].clone()):
        optimizer.state[p][name] = bad
        before = snapshot(optimizer)
        with pytest.raises(ValueError, match=name):
            optimizer.step()
        assert_same(snapshot(optimizer), before)
