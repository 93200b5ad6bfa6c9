"""The other optimizers under test, set up for the same update on the same gradients."""

import importlib.util
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from muon_adamw.tools.benchmark.contenders import (
    DECAY,
    LR,
    MOMENTUM,
    A,
    B,
    Builder,
    C,
    Contender,
    on_matrices,
    ours,
    torch_muon,
)
from muon_adamw.tools.benchmark.workloads import Workload


def _timm_muon(params: list[Tensor], **options: Any) -> Any:
    from timm.optim import Muon

    return Muon(params, ns_coefficients=(A, B, C), adjust_lr_fn="match_rms_adamw", **options)


def _gram_muon(params: list[Tensor], **options: Any) -> Any:
    from gram_newton_schulz import Muon

    table = 5 * [(A, B, C)]
    return Muon(params, ns_coefficients=table, gram_newton_schulz_restart_iterations=[3], **options)


def _five_steps(x: Tensor) -> Tensor:
    for _ in range(5):
        r = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(r, r, r, beta=B, alpha=C), x, beta=A)
    return x


def _stack_step(
    weight: Tensor,
    grad: Tensor,
    momentum: Tensor,
    dtype: torch.dtype,
    orthogonalize: Callable[[Tensor], Tensor],
) -> None:
    torch.add(grad, momentum, alpha=MOMENTUM, out=momentum)
    x = torch.add(grad, momentum, alpha=MOMENTUM).to(dtype)
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    x = orthogonalize(x)
    weight.mul_(1 - LR * DECAY).sub_(x, alpha=LR * 0.2 * x.size(2) ** 0.5)


def batched_loop(
    workload: Workload,
    grads: list[Tensor],
    dtype: torch.dtype,
    compiled: bool = False,
    orthogonalize: Callable[[Tensor], Tensor] = _five_steps,
) -> Contender:
    """The definition on stacks made beforehand, all wide, so that it pays for no gathering."""
    by_shape = defaultdict(list)
    for weight, grad in zip(workload, grads, strict=True):
        matrices = grad.view(weight.view)
        matrices = matrices.mT if matrices.size(1) > matrices.size(2) else matrices
        by_shape[matrices.shape[1:]].append(matrices)
    stacks = []
    for shape, pieces in by_shape.items():
        whole = torch.cat(pieces).to(torch.promote_types(dtype, torch.float32)).contiguous()
        # On a CPU, chunks that fit the cache and the allocator's pool beat one large batch.
        threads = torch.get_num_threads()
        size = threads * max(1, 2**19 // shape.numel()) if whole.is_cpu else len(whole)
        stacks += [(torch.zeros_like(g), g, torch.zeros_like(g)) for g in whole.split(size)]
    function = torch.compile(_stack_step, dynamic=False) if compiled else _stack_step

    def step() -> None:
        for tensors in stacks:
            function(*tensors, dtype, orthogonalize)

    _, rows, columns = workload[0].view
    return Contender(step, [stacks[0][0][0].T if rows > columns else stacks[0][0][0]])


def peers(device: torch.device) -> dict[str, tuple[torch.dtype, Builder]]:
    """The installed peers, each with the type of its products."""
    bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
    found: dict[str, tuple[torch.dtype, Builder]] = {
        "torch.optim.Muon": (bf16, torch_muon),
        "loop bf16": (bf16, partial(batched_loop, dtype=bf16)),
    }
    if device.type == "cpu":
        found["loop f32"] = (fp32, partial(batched_loop, dtype=fp32))
    else:
        found["loop bf16 compiled"] = (bf16, partial(batched_loop, dtype=bf16, compiled=True))
    if device.type == "cpu" and importlib.util.find_spec("timm"):
        found["timm"] = (bf16, partial(on_matrices, _timm_muon))
    if importlib.util.find_spec("gram_newton_schulz"):
        has_kernels = device.type == "cuda" and importlib.util.find_spec("quack") is not None
        for kernels in {False, has_kernels}:
            make = partial(_gram_muon, ns_use_kernels=kernels)
            found["gram-newton-schulz" + " kernels" * kernels] = (fp16, partial(on_matrices, make))
    return found


def back_ends(device: torch.device) -> dict[str, Builder]:
    """The first is the default, which the ratios are for."""
    if device.type == "cpu":
        return {"ours": ours}
    others = {"compiled": {"ns_compile": True}, "plain": {"ns_backend": "plain"}}
    return {"ours": ours} | {f"ours {name}": partial(ours, **o) for name, o in others.items()}
