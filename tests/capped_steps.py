"""Steps with more and more room in the address space, and prints what became of each step."""

import json
import resource

import torch
from runs import adamw, give_gradients, muon, parameter, params_of

from muon_adamw import MuonAdamW

KINDS = {
    "many matrices": {"shape": (30_000, 3, 3)},
    "first": {"is_first": True},
    "first bfloat16": {"is_first": True, "dtype": torch.bfloat16},
    "bfloat16": {"dtype": torch.bfloat16},
    "measured": {"track_updates": True},
    "resumed": {"is_resumed": True},
    "torch": {"ns_backend": "torch", "cautious_decay": True, "normuon_beta2": 0.9},
    "torch bfloat16": {"ns_backend": "torch", "dtype": torch.bfloat16},
    "channels last": {"memory_format": torch.channels_last},
}


def everything(optimizer):
    state = [tensor for entries in optimizer.state.values() for tensor in entries.values()]
    return [tensor.detach().clone() for tensor in params_of(optimizer) + state]


def build(
    shape=(32, 8192),
    dtype=torch.float32,
    memory_format=torch.contiguous_format,
    is_first=False,
    is_resumed=False,
    **options,
):
    table = parameter(32, 32, 32, 32, dtype=dtype).detach().contiguous(memory_format=memory_format)
    groups = [muon(parameter(*shape, dtype=dtype), muon_shape=shape), adamw(table.requires_grad_())]
    optimizer = MuonAdamW(groups, master_weights=True, **options)
    give_gradients(optimizer)
    if not is_first:
        optimizer.step()
    if is_resumed:
        optimizer.load_state_dict(optimizer.state_dict())
    return optimizer


def outcomes(optimizer):
    before, (_, hard) = everything(optimizer), resource.getrlimit(resource.RLIMIT_AS)
    for mebibytes in range(200):
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), hard))
        try:
            optimizer.step()
            failed = False
        except (MemoryError, RuntimeError):
            failed = True
        resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
        if not failed:
            yield "whole"
            return
        after = everything(optimizer)
        is_same = len(after) == len(before) and all(map(torch.equal, after, before))
        yield "absent" if is_same else "half"


if __name__ == "__main__":
    print(json.dumps({kind: list(outcomes(build(**options))) for kind, options in KINDS.items()}))
