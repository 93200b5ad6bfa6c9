"""Computes the owner planner's balance and traffic for large models: python -m benchmarks.planner.

Nothing is run but the planner, so the figures are the same on any machine.
"""

import math
from collections import Counter
from typing import NamedTuple

from muon_adamw import _core

RANKS = [8, 16, 32, 64, 128, 256, 512, 1024]
MOST_EXPERT_RANKS = 64
DIRECTION_BYTES, UPDATE_BYTES = 4, 2


class Weight(NamedTuple):
    shape: tuple[int, ...]
    view: tuple[int, ...] | None = None
    splits: tuple[int, ...] | None = None


def mlp(width: int, hidden: int) -> list[Weight]:
    return [Weight((hidden, width)), Weight((hidden, width)), Weight((width, hidden))]


def llama_70b() -> list[Weight]:
    return 80 * (2 * [Weight((8192, 8192)), Weight((1024, 8192))] + mlp(8192, 28672))


def deepseek_v3() -> list[Weight]:
    attention = [
        Weight((1536, 7168)),
        Weight((128 * 192, 1536), (128, 192, 1536)),
        Weight((576, 7168), None, (512, 64)),
        Weight((128 * 256, 512), (128, 256, 512), (128, 128)),
        Weight((7168, 16384)),
    ]
    experts = [
        Weight((256, 4096, 7168), (256, 2, 2048, 7168)),
        Weight((256, 7168, 2048), (256, 7168, 2048)),
    ]
    return 61 * attention + 3 * mlp(7168, 18432) + 58 * (experts + mlp(7168, 2048))


def plan_for(weights: list[Weight], ranks: int) -> _core.Plan:
    """FSDP2 cuts rows. Experts are dealt to up to 64 ranks, and further ranks cut their rows."""

    def planned(weight: Weight) -> tuple[_core.Options, _core.Sharding]:
        cuts = [(0, ranks, 1)]
        if len(weight.shape) == 3 and ranks > MOST_EXPERT_RANKS:
            cuts = [(1, ranks // MOST_EXPERT_RANKS, 1), (0, MOST_EXPERT_RANKS, 1)]
        group = {"algorithm": "muon", "muon_shape": weight.view, "muon_split_sizes": weight.splits}
        return _core.Options(group), _core.Sharding(weight.shape, cuts, range(ranks))

    known = {weight: planned(weight) for weight in set(weights)}
    return _core.Plan([known[weight] for weight in weights], "float32")


def matrix_costs(weights: list[Weight]) -> Counter[float]:
    """How many independent matrices there are of each cost."""
    costs: Counter[float] = Counter()
    for weight, copies in Counter(weights).items():
        *leading, rows, columns = weight.view or weight.shape
        for part in weight.splits or [rows]:
            costs[plan_for([Weight((part, columns))], 1).loads[0]] += copies * math.prod(leading)
    return costs


def least_possible_load(costs: Counter[float], ranks: int) -> float:
    """A load that no assignment of whole matrices can beat, whichever ranks hold them.

    A load is ruled out by a weighting under which no rank carries more than 1, and the matrices
    weigh more than there are ranks: those of Martello and Toth, and of Fekete and Schepers.
    """

    def weighed(size: float, least: float, parts: int) -> float:
        size = 1.0 if size > 1 - least else size if size >= least else 0.0
        return (math.ceil((parts + 1) * size) - 1) / parts if parts and size else size

    def is_ruled_out(load: float) -> bool:
        thresholds = [0.0] + [cost / load for cost in costs if cost <= load / 2]
        return any(
            sum(count * weighed(cost / load, least, parts) for cost, count in costs.items()) > ranks
            for least in thresholds
            for parts in range(20)
        )

    low = max(max(costs), sum(cost * count for cost, count in costs.items()) / ranks)
    high = 2 * low
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if is_ruled_out(middle) else (low, middle)
    return low


def main() -> None:
    print("| Model | Ranks | Busiest | In lockstep | Rounds | GB sent, mean | GB sent, most |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, weights in {"Llama 70B": llama_70b(), "DeepSeek-V3": deepseek_v3()}.items():
        costs = matrix_costs(weights)
        for ranks in RANKS:
            plan, best = plan_for(weights, ranks), least_possible_load(costs, ranks)
            sent = [(DIRECTION_BYTES * a + UPDATE_BYTES * b) / 1e9 for a, b in plan.traffic]
            print(
                f"| {name} | {ranks:,} | {max(plan.loads) / best:.3f} | "
                f"{plan.lockstep_load / best:.2f} | {plan.round_count} | "
                f"{sum(sent) / ranks:.2f} | {max(sent):.2f} |"
            )


if __name__ == "__main__":
    main()
