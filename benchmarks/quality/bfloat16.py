"""Shows an optimizer a bfloat16 model, while the task computes in float32 on the same values.

That measures what the optimizer loses to rounding, apart from the activations, and runs as fast on
a CPU without bfloat16 instructions.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from .task import OptimizerClass


def on_bfloat16_weights(build: OptimizerClass, params: Iterable[Any], **options: Any) -> Optimizer:
    params = list(params)
    groups = params if isinstance(params[0], dict) else [{"params": params}]
    tensors = [p for group in groups for p in group["params"]]

    def convert(dtype: torch.dtype) -> None:
        for p in tensors:
            grad, p.grad = p.grad, None
            p.data = p.data.to(dtype)
            p.grad = None if grad is None else grad.to(dtype)

    convert(torch.bfloat16)
    optimizer = build(params, **options)
    convert(torch.float32)
    optimizer.register_step_pre_hook(lambda *_: convert(torch.bfloat16))
    optimizer.register_step_post_hook(lambda *_: convert(torch.float32))
    return optimizer
