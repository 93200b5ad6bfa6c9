"""`muon-adamw benchmark`: checks and times the step beside `torch.optim.Muon`, on this device."""

import argparse
import sys

import torch

from ..benchmark import contenders, contest, table, workloads
from ..training.devices import resolve_device
from .errors import printable


def run(arguments: argparse.Namespace) -> None:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = resolve_device(arguments.device or accelerator or "cpu")
    options = dict(arguments.option)
    # A mistake in the options is better found now than after the first workload's references.
    contenders.ours([workloads.linear(2, 2)], [torch.ones(2, 2, device=device)], **options)
    torch.manual_seed(0)
    outcomes: dict[str, contest.Outcome] = {}
    left_out = {}
    for name, workload in workloads.for_command().items():
        if outcomes and contest.is_too_slow(workload, device):
            left_out[name] = "too slow here"
            continue
        print(f"Timing {name} on {device}.", file=sys.stderr)
        try:
            outcomes[name] = contest.run(workload, device, options)
        except (torch.OutOfMemoryError, MemoryError):
            if not outcomes:
                raise
            left_out[name] = "out of memory"
    print(printable(table.markdown(outcomes, left_out, device, options)))
    if failed := [name for name, outcome in outcomes.items() if not outcome.is_accurate]:
        raise ValueError(
            f"the update is less accurate than it should be on {', '.join(failed)}; please report "
            "the table, and train with ns_backend='plain' on this device meanwhile"
        )
