"""Runs a model on an example, and leaves no mark on it or on the random generators."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..compat import own_buffers, own_parameters, submodules, tree_leaves, tree_map_only

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_arguments(example: object) -> Arguments:
    """Positional and keyword arguments, with copies of the tensors, which a model may overwrite."""
    arguments: Arguments
    if isinstance(example, Mapping):
        if not all(isinstance(key, str) for key in example):
            raise TypeError(
                "a mapping in example_inputs holds keyword arguments, so its keys must be strings. "
                "To pass it as one argument, write example_inputs=(mapping,)"
            )
        arguments = (), dict(example)
    else:
        arguments = example if type(example) is tuple else (example,), {}
    with torch.inference_mode(False):
        copies: Arguments = tree_map_only(Tensor, lambda each: each.detach().clone(), arguments)
    return copies


@contextmanager
def undone_afterwards(model: nn.Module, arguments: Arguments) -> Iterator[None]:
    """A block in which `model` runs eagerly, without gradients, and on copies of its buffers."""
    tensors = [*model.parameters(), *model.buffers(), *tree_leaves(arguments)]
    devices = {each.device for each in tensors if isinstance(each, Tensor)}
    with ExitStack() as stack:
        # Inference mode would hide the matrix products inside whole layers, as would the fast path.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(preserved_generators(devices))
        _keep_modules(stack, model)
        for parameter in model.parameters():
            stack.callback(_restore_flags, parameter, parameter.requires_grad, parameter.grad)
            parameter.grad = None
        yield


@contextmanager
def preserved_generators(devices: Iterable[torch.device]) -> Iterator[None]:
    """Hands back the random generators of Python, NumPy, the CPU and `devices` as they were."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def _keep_modules(stack: ExitStack, model: nn.Module) -> None:
    """Attributes come back with the buffers, since a cache often has a part in each."""
    copies: dict[int, Tensor] = {}
    for module in model.modules():
        attributes, buffers = vars(module), own_buffers(module)
        for table in (attributes, buffers, own_parameters(module), submodules(module)):
            stack.callback(_restore_entries, table, dict(table))
        for value in attributes.values():
            if isinstance(value, torch.Generator):
                stack.callback(value.set_state, value.get_state())
        for name, buffer in buffers.items():
            if buffer is not None:
                if id(buffer) not in copies:
                    copies[id(buffer)] = buffer.clone()
                buffers[name] = copies[id(buffer)]


def _restore_entries(table: dict[str, Any], entries: dict[str, Any]) -> None:
    for key in [key for key in table.keys() if key not in entries]:  # noqa: SIM118
        del table[key]
    for key, value in entries.items():
        table[key] = value


def _restore_flags(parameter: nn.Parameter, requires_grad: bool, grad: Tensor | None) -> None:
    if parameter.requires_grad != requires_grad:
        parameter.requires_grad_(requires_grad)
    parameter.grad = grad
