"""Lets one tensor be the learning rate of several groups, under any scheduler.

Schedulers write to a group's tensor in place, so `ReduceLROnPlateau` would cut a shared one once
for each group, and a schedule that differs by group would overwrite itself. Each group therefore
gets a copy, which follows what the user writes to the original.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from .. import compat
from .._groups import Group


class _Link:
    """The user's tensor, and the groups' copies of it."""

    def __init__(self, original: Tensor, copies: list[Tensor]) -> None:
        self.original, self.copies = original, copies
        self._value = original.detach().clone()
        """What the original held when the two last agreed."""
        self._seen = self._stamps()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, (self.original, self.copies)

    def _stamps(self) -> list[object]:
        # A write through `.data` shows only in the value, but reading a device's would wait for it.
        pair = self.original, self.copies[0]
        return [(compat.version_counter(t), t.is_cpu and t.item()) for t in pair]

    @compat.never_compiled
    def synchronize(self) -> None:
        stamps = self._stamps()
        if stamps == self._seen:
            return
        with torch.inference_mode():
            if stamps[0] != self._seen[0]:
                for copy in self.copies:
                    copy.copy_(self.original)
            else:  # The user's tensor shows the schedule, as it does in PyTorch.
                self.original.copy_(self.copies[0])
            self._value.copy_(self.original)
        self._seen = self._stamps()

    def synchronize_on_device(self) -> None:
        """The same without the host, which a CUDA graph's replay does not ask."""
        with torch.inference_mode():
            is_written = self.original != self._value
            for copy in self.copies:
                copy.copy_(self.original.where(is_written, copy))
            self._value.copy_(self.original.copy_(self.copies[0]))
        self._seen = self._stamps()


class TensorLearningRates:
    def __init__(self) -> None:
        self._links: list[_Link] = []

    def synchronize(self) -> None:
        for link in self._links:
            link.synchronize()

    def synchronize_on_device(self, groups: list[Group]) -> None:
        for link in self._links:
            if not link.original.is_cpu and all(group.get("capturable") for group in groups):
                link.synchronize_on_device()

    def carry_over(self, before: list[Any], groups: list[Group]) -> None:
        """Loaded groups keep their tensors from `before`, so that writes still reach them."""
        originals = {id(copy): link.original for link in self._links for copy in link.copies}
        values, seen = {}, set()
        for at, lr in enumerate(before):
            if isinstance(lr, Tensor):
                values[at] = groups[at]["lr"]
                groups[at]["lr"] = originals.get(id(lr), lr) if id(lr) in seen else lr
                seen.add(id(lr))
        self.separate(groups, values)

    def separate(self, groups: list[Group], values: dict[int, Any] | None = None) -> None:
        """Gives groups that share a tensor a copy each, then sets those with these indices."""
        rates = {at: lr for at, g in enumerate(groups) if isinstance(lr := g.get("lr"), Tensor)}
        if not rates:
            return
        holders = Counter(map(id, rates.values()))
        links = {id(link.original): link for link in self._links}
        shared = {at: lr for at, lr in rates.items() if holders[id(lr)] > 1 or id(lr) in links}
        if not shared and not values:
            return
        copies = {key: [c for c in link.copies if id(c) in holders] for key, link in links.items()}
        originals = {key: link.original for key, link in links.items()}
        with torch.inference_mode(False), torch.no_grad():
            for at, lr in shared.items():
                groups[at]["lr"], originals[id(lr)] = lr.detach().clone(), lr
                copies.setdefault(id(lr), []).append(groups[at]["lr"])
            for at, value in (values or {}).items():
                groups[at]["lr"].fill_(float(value))
        self._links = [_Link(originals[key], each) for key, each in copies.items() if each]
