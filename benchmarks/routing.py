"""Times routing, the audit and construction for a model with 50,000 parameters, in CPU time.

python benchmarks/routing.py
"""

import statistics
import time

import torch
from torch import nn

from muon_adamw import AutoMuonAdamW, MuonAdamW, audit, route

LAYERS, EXPERTS, WIDTH = 65, 256, 512
REPEATS = 5
LIVE_OBJECTS = 5_000_000


def block():
    """Each expert has three modules of its own, which makes the most parameters."""
    experts = (
        nn.ModuleDict(
            {name: nn.Linear(WIDTH, WIDTH, bias=False) for name in ("gate", "up", "down")}
        )
        for _ in range(EXPERTS)
    )
    return nn.ModuleDict(
        {
            "norm": nn.LayerNorm(WIDTH),
            "attention": nn.MultiheadAttention(WIDTH, 8),
            "router": nn.Linear(WIDTH, EXPERTS, bias=False),
            "experts": nn.ModuleList(experts),
        }
    )


def report(label, work):
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    print(f"{label}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")


def main():
    with torch.device("meta"):
        blocks = (block() for _ in range(LAYERS))
        model = nn.Sequential(nn.Embedding(32_000, WIDTH), *blocks, nn.Linear(WIDTH, 32_000))
    routing = route(model)
    optimizer = torch.optim.SGD(routing.param_groups)
    print(f"{len(routing):,} parameters in {len(list(model.modules())):,} modules")
    report("route, with groups", lambda: route(model).param_groups)
    report("audit", lambda: audit(model, optimizer))
    report("table", lambda: str(routing))

    # Like a data set in memory. Lists, because the collector leaves numbers and strings out.
    ballast = [[] for _ in range(LIVE_OBJECTS)]
    print(f"with {len(ballast):,} more live objects")
    report("MuonAdamW.from_model", lambda: MuonAdamW.from_model(model))
    report("AutoMuonAdamW", lambda: AutoMuonAdamW(model.parameters()))
    report("AutoMuonAdamW with model=", lambda: AutoMuonAdamW(model.parameters(), model=model))


if __name__ == "__main__":
    main()
