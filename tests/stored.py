"""Optimizers with every storage, and their state as docs/memory.md says to read it."""

import numpy as np
import torch
from runs import adamw, muon, parameter, params_of

from muon_adamw import MuonAdamW

STORAGES = {
    "float32-copy": {"state_dtype": None, "master_weights": True},
    "float32-stochastic": {"state_dtype": None, "master_weights": "stochastic"},
    "bfloat16-copy": {"state_dtype": torch.bfloat16, "master_weights": True},
    "int8-remainder": {"state_dtype": torch.int8, "master_weights": "remainder"},
    "int8-stochastic": {"state_dtype": torch.int8, "master_weights": "stochastic"},
    "bfloat16-remainder": {"state_dtype": torch.bfloat16, "master_weights": "remainder"},
    "auto": {"state_dtype": "auto", "master_weights": "auto"},
}
MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def stored(dtype=torch.bfloat16, **options):
    """The same weights on every call. Rows end within a block, and the last one is small."""
    torch.manual_seed(1)
    shapes = [(24, 200), (24, 200), (100, 48), (4100,), (12,)]
    params = [parameter(*shape, dtype=dtype) for shape in shapes]
    return MuonAdamW([muon(*params[:2]), adamw(*params[2:])], **{"lr": 1e-3} | options)


def as_numpy(tensor):
    return tensor.detach().cpu().double().numpy()


def moment(state, name):
    if name in state:
        return torch.from_numpy(as_numpy(state[name]))
    codes = as_numpy(state[f"{name}_codes"])
    rows = codes.reshape(len(codes), -1)
    scales = np.repeat(as_numpy(state[f"{name}_scales"]), 32, axis=1)[:, : rows.shape[1]]
    shares = (rows / 255) ** 4 if "_sq" in name else rows * abs(rows) / 127**2
    return torch.from_numpy((scales * shares).reshape(codes.shape))


def moments(optimizer):
    states = [optimizer.state[p] for p in params_of(optimizer)]
    return [moment(s, n) for s in states for n in MOMENTS if n in s or f"{n}_codes" in s]


def weight(p, state):
    if "master_remainder" not in state:
        return torch.from_numpy(as_numpy(state.get("master_weight", p)))
    bits = as_numpy(p).astype(np.float32).view(np.int32)
    remainders = as_numpy(state["master_remainder"]).astype(np.int32) * (as_numpy(p) != 0)
    return torch.from_numpy((bits + remainders).view(np.float32)).double()


def weights(optimizer):
    return [weight(p, optimizer.state.get(p, {})) for p in params_of(optimizer)]


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()
