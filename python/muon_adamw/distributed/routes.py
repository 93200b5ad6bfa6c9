"""An all-to-all over several axes of a mesh, as one along each of them.

A mesh has a process group for each axis, but none for a product of axes, and making one takes every
rank of the job. So the ranks on a message's way pass it on.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise, product

from .buffers import Buffer, Slot, coalesce
from .instructions import AllToAll, Copy, Instruction, Wait
from .shardings import RankGroup

Pair = tuple[int, int]
"""A sender and a receiver, as indices into the group's ranks."""


class Route:
    """The messages that pass through this rank. The innermost axis, the fastest, is first."""

    def __init__(self, ranks: RankGroup) -> None:
        self._hops = []
        stride = 1
        for axis, (_, order) in reversed(list(enumerate(ranks.axes))):
            before, after = (list(self._here(ranks, n)) for n in (stride, stride * len(order)))
            peers = [order[rank // stride % len(order)] for rank in range(len(ranks.ranks))]
            outgoing, incoming = ([list[Pair]() for _ in order] for _ in range(2))
            for pair in before:
                outgoing[peers[pair[1]]].append(pair)
            for pair in after:
                incoming[peers[pair[0]]].append(pair)
            self._hops.append((axis, outgoing, incoming))
            stride *= len(order)
        self.pairs = [pair for _, *sides in self._hops for side in sides for pair in _flat(side)]

    @staticmethod
    def _here(ranks: RankGroup, inner: int) -> Iterator[Pair]:
        """Those whose way along the innermost axes, of `inner` ranks together, ends here."""
        outer, within = divmod(ranks.rank, inner)
        senders = range(outer * inner, (outer + 1) * inner)
        return product(senders, range(within, len(ranks.ranks), inner))

    def offsets(self, sizes: dict[Pair, int]) -> tuple[dict[int, int], dict[int, int]]:
        """Where the message to each rank must be put, and where the one from each will arrive."""
        sent, received = _offsets(self._hops[0][1], sizes), _offsets(self._hops[-1][2], sizes)
        return (
            {receiver: offset for (_, receiver), offset in sent.items()},
            {sender: offset for (sender, _), offset in received.items()},
        )

    def send(
        self, sizes: dict[Pair, int], source: Buffer, target: Buffer
    ) -> tuple[list[Instruction], Wait]:
        """What starts the messages, and what waits for them. It overwrites `source`."""

        def start(axis: int, outgoing: list[list[Pair]], incoming: list[list[Pair]]) -> AllToAll:
            sent, received = (
                [sum(map(sizes.__getitem__, each)) for each in side]
                for side in (outgoing, incoming)
            )
            flat = target.slot(0, (sum(received),)), source.slot(0, (sum(sent),))
            return AllToAll(axis, *flat, received, sent)

        def slots(buffer: Buffer, side: list[list[Pair]]) -> dict[Pair, Slot]:
            return {p: buffer.slot(at, (sizes[p],)) for p, at in _offsets(side, sizes).items()}

        instructions: list[Instruction] = [last := start(*self._hops[0])]
        for (_, _, arrived), hop in pairwise(self._hops):
            sources = slots(target, arrived)
            copies = coalesce((slot, sources[pair]) for pair, slot in slots(source, hop[1]).items())
            instructions += [Wait([last]), Copy(copies), last := start(*hop)]
        return instructions, Wait([last])


def _flat(side: list[list[Pair]]) -> list[Pair]:
    return [pair for of_peer in side for pair in of_peer]


def _offsets(side: list[list[Pair]], sizes: dict[Pair, int]) -> dict[Pair, int]:
    pairs = _flat(side)
    return dict(zip(pairs, accumulate(map(sizes.__getitem__, pairs), initial=0), strict=False))
