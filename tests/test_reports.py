import math

import pytest
import torch
from runs import adamw, give_gradients, hybrid, muon, parameter, params_of, train

from muon_adamw import MuonAdamW


def flat(group):
    return torch.cat([p.detach().double().flatten() for p in group["params"]])


@pytest.mark.parametrize("options", [{}, {"cautious_decay": True, "normuon_beta2": 0.9}], ids=str)
def test_update_ratio_is_the_relative_change_of_each_group(backend, options):
    optimizer = train(hybrid(ns_backend=backend, track_updates=True, **options), [0])
    before = [flat(group) for group in optimizer.param_groups]
    give_gradients(optimizer, 1)
    params_of(optimizer)[1].grad = None
    optimizer.step()
    for old, group, record in zip(
        before, optimizer.param_groups, optimizer.report().groups, strict=True
    ):
        expected = ((flat(group) - old).norm() / old.norm()).item()
        assert record.update_ratio == pytest.approx(expected, rel=1e-5)


def test_only_the_first_step_after_a_load_is_measured_unasked():
    def measured():
        return [group.update_ratio is not None for group in optimizer.report().groups]

    optimizer = train(hybrid(), [0])
    assert measured() == [False, False]
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, [1])
    assert measured() == [True, True]
    train(optimizer, [2])
    assert measured() == [False, False]


def test_records_table_and_flat_keys():
    zero = torch.nn.Parameter(torch.zeros(3))
    groups = [
        muon(parameter(4, 6), name="hidden"),
        muon(parameter(6, 6, dtype=torch.float64), name="hidden", ns_backend="torch"),
        adamw(zero, lr=torch.tensor(0.5), name="\x1b[31m"),
        adamw(),
    ]
    report = train(MuonAdamW(groups, track_updates=True), [0, 1]).report()
    assert [(g.algorithm, g.numel, g.state_dtype, g.steps, g.backend) for g in report.groups] == [
        ("muon", 24, torch.float32, 2, "native"),
        ("muon", 36, torch.float64, 2, "torch"),
        ("adamw", 3, torch.float32, 2, "fused"),
        ("adamw", 0, None, 0, ""),
    ]
    numbers = report.to_dict()
    assert (numbers["hidden.1/numel"], numbers["\x1b[31m/lr"], numbers["skipped_steps"]) == (
        36,
        0.5,
        0,
    )
    assert all(math.isfinite(number) for number in numbers.values())
    assert len(str(report).splitlines()) == 6
    assert "\x1b" not in str(report)


def test_the_adamw_side_names_the_kernel_that_its_storage_takes():
    groups = [
        adamw(parameter(4, dtype=torch.bfloat16), master_weights=True),
        adamw(parameter(64, 64), state_dtype=torch.int8),
        adamw(parameter(4), state_dtype=torch.int8),
    ]
    assert [g.backend for g in MuonAdamW(groups).report().groups] == ["native", "native", "fused"]
