"""The native back end reserves memory before it writes, and never aborts for want of it."""

import os
import subprocess
import sys

import pytest
import torch

from muon_adamw import _core


def jobs(weight):
    options = _core.Options({**dict(_core.Options.defaults()), "algorithm": "muon"})
    grad = torch.arange(weight.numel()).sin().view_as(weight)
    lists = [_core.Tensors([each], "tensor", str) for each in (grad, weight, grad * 0)]
    return [_core.Jobs.step(options, *lists[:2], {_core.MOMENTUM: lists[2]}, [])]


def test_prepared_steps_change_nothing_until_they_run_in_any_order():
    shapes = [(16, 24), (300, 200), (8, 8)]
    expected, weights = ([torch.ones(shape) for shape in shapes] for _ in range(2))
    for weight in expected:
        _core.Cpu().prepare(jobs(weight), False, 2).run()
    cpu = _core.Cpu()
    steps = [cpu.prepare(jobs(weight), True, 2) for weight in weights]
    assert all((weight == 1).all() for weight in weights)
    for at in (1, 2, 0):
        ((change, before),) = steps[at].run()
        assert torch.equal(weights[at], expected[at])
        assert change == pytest.approx((weights[at] - 1).square().sum().item(), rel=1e-4)
        assert before == weights[at].numel()
    with pytest.raises(RuntimeError, match="already run"):
        steps[0].run()


# Raises the limit on the address space a little at a time, from none at all, through the first
# steps of a process. Those start the threads and make faer's buffers.
CAPPED = """
import resource, torch
from muon_adamw import _core

torch.set_num_threads(1)
weights = [torch.ones(shape) for shape in [(300, 300), *3000 * [(3, 5)]]]
grads, momenta = ([torch.ones_like(each) for each in weights] for _ in range(2))
options = _core.Options({**dict(_core.Options.defaults()), "algorithm": "muon"})
cpu, outcomes = _core.Cpu(), set()
# Older PyTorch reports its own failure to allocate a storage object as a RuntimeError.
refusals = (MemoryError, RuntimeError) if torch.__version__ < "2.16" else MemoryError
_, hard = resource.getrlimit(resource.RLIMIT_AS)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for room in (int(50_000 * 1.2**power) for power in range(66)):
    before = [weights[0][0, 0].item(), weights[-1][0, 0].item()]
    resource.setrlimit(resource.RLIMIT_AS, (size + room, hard))
    try:
        lists = [_core.Tensors(each, "tensor", str) for each in (grads, weights, momenta)]
        lists = [_core.Jobs.step(options, *lists[:2], {_core.MOMENTUM: lists[2]}, [])]
        cpu.prepare(lists, True, 4).run()
        is_taken = True
    except refusals:
        is_taken = False
    lists = None
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    after = [weights[0][0, 0].item(), weights[-1][0, 0].item()]
    assert [old != new for old, new in zip(before, after)] == [is_taken, is_taken]
    outcomes.add(is_taken)
assert outcomes == {False, True}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on the address space")
def test_a_step_under_any_memory_limit_is_taken_or_raises():
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    result = subprocess.run(
        [sys.executable, "-c", CAPPED], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
