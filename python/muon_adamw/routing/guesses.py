"""Guesses the heads and routers that nothing declares, from the widths that layers read and write.

Each module is summed up, from the leaves to the root, by the widths that it takes in and by its
ends: the layers whose output nothing inside it reads. The ends of the root may be heads. A wrong
guess forgoes a gain on one layer, whereas a missed head does harm, so a doubt leaves an end open.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from torch import nn

from .layers import MOST_RAW_CHANNELS, Layer
from .tree import Node, Tree

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# Not the sigmoid, tanh, softplus or softmax, which end a head just as often.
_HIDDEN_ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU),
    *(nn.Mish, nn.Hardswish, nn.GLU),
)


@dataclass(slots=True, eq=False)
class _Part:
    """A module that holds layers, as its siblings see it."""

    node: Node
    ends: list[Layer]
    reads: set[int]
    """The widths that it takes from outside."""
    writes: set[int]
    """The widths that it may hand on, which outlast the ends that write them."""
    first: Layer
    last: Layer
    size: int = 1
    """How many layers it holds."""


def guess_roles(
    tree: Tree, layers: list[Layer], library_models: set[Node], embedding_widths: set[int]
) -> None:
    """Mark what may be a head or a router, among the layers that have no role yet."""
    # A depthwise convolution mixes no channels, so the layer before it can still be a head.
    parts = {
        layer.node: _Part(layer.node, [layer], {layer.inputs}, {layer.outputs}, layer, layer)
        for layer in layers
        if not layer.is_depthwise
    }
    for node in reversed(tree.nodes):
        if node.children and (members := _members(node, parts)):
            parts[node] = part = _join(node, members)
            if node in library_models:
                part.ends = _ends_of_library_model(part)
    for end in parts[tree.root].ends if tree.root in parts else ():
        # Such features meet the embedding again, in a head that has no module of its own.
        if end.is_open and not (end.gives_features and end.outputs in embedding_widths):
            end.assign("guessed_head")


def _ends_of_library_model(model: _Part) -> list[Layer]:
    """Its blocks are hidden whatever their widths, and it would have named another wide head."""
    ends = [end for end in model.ends if not end.node.is_in_block(_LISTS, below=model.node)]
    if ends and any(use.node.role == "head" for _, use in model.node.named_uses()):
        return [end for end in ends if end.is_narrow]
    return ends


def _forward(node: Node) -> object:
    return getattr(type(node.module), "forward", None)  # A scripted module's class has none.


def _is_chain(node: Node) -> bool:
    return _forward(node) is nn.Sequential.forward


def _is_collection(node: Node) -> bool:
    """Whether it is the root, and holds models without ever calling them."""
    return node.parent is None and _forward(node) is nn.Module.forward


def _members(node: Node, parts: dict[Node, _Part]) -> list[_Part]:
    """The parts among a node's own weights and its children."""
    members = [parts[node]] if node in parts else []
    for child in node.children.values():
        if child in parts:
            members.append(parts[child])
        elif members and _takes_features(child, members[-1].last, _is_chain(node)):
            members[-1].last.gives_features = True
    return members


def _takes_features(node: Node, layer: Layer, is_next: bool) -> bool:
    """Outside a `Sequential` order says little, so only a normalization of that width counts."""
    if is_next and isinstance(node.module, _HIDDEN_ACTIVATIONS):
        return True
    if "Norm" not in type(node.module).__name__:
        return False
    return is_next or any(use.parameter.shape == (layer.outputs,) for use in node.uses)


def _join(node: Node, members: list[_Part]) -> _Part:
    first, last = members[0], members[-1]
    size = sum([member.size for member in members])
    if node.is_one_layer:
        ends = [end for member in members for end in member.ends]
        reads = set().union(*(member.reads for member in members))
        return _Part(node, ends, reads, {end.outputs for end in ends}, first.first, last.last)
    if not _is_chain(node):
        _mark_routers(node, members)
    if len(members) == 1:
        return _Part(node, first.ends, first.reads, first.writes, first.first, first.last, size)
    for member in members[1:]:
        for end in member.ends:
            end.restores_width |= end.outputs in first.reads
    if isinstance(node.module, _LISTS) and not _is_collection(node):
        _close_repeated_blocks(members)
    if _is_chain(node):
        return _Part(
            node, _ends_of_chain(members), first.reads, last.writes, first.first, last.last, size
        )
    _mark_pairs(members)
    siblings = _Siblings(node, members)
    ends = siblings.unread_ends()
    writes = last.writes.union([end.outputs for end in ends])
    return _Part(node, ends, set(siblings.unexplained), writes, first.first, last.last, size)


def _ends_of_chain(members: list[_Part]) -> list[Layer]:
    """Each entry of a `Sequential` feeds the next, but a narrow side branch of one may not."""
    branches = [
        end
        for member, following in pairwise(members)
        for end in member.ends
        if end is not member.last and end.is_narrow and end.outputs not in following.reads
    ]
    return branches + members[-1].ends


def _close_repeated_blocks(members: list[_Part]) -> None:
    """A repeated block that keeps its width adds into a stream, and projects for its own use."""
    blocks = [member for member in members if member.size > 1]
    if len(blocks) < 2:
        return
    kinds = Counter([type(block.node.module) for block in blocks])
    for block in blocks:
        if kinds[type(block.node.module)] < 2 or block.reads.isdisjoint(block.writes):
            continue
        # The last layer of a plain `Sequential` is its output, with no stream beside it.
        kept = [block.last] if _is_chain(block.node) and block.last in block.ends else []
        for end in block.ends:
            is_inner = end is not block.last
            if end in kept:
                continue
            if end.is_narrow and is_inner and end.outputs not in block.reads:
                if end.is_open:
                    end.assign("guessed_router")
            elif end.is_narrow or not (
                (is_inner and (end.is_paired or end.outputs >= end.inputs))
                or _divides(end.outputs, block.reads)
            ):
                kept.append(end)
        block.ends = kept


def _divides(width: int, others: set[int]) -> bool:
    """Whether a width is a whole multiple, or a whole fraction, of one of the others."""
    return any(width and other and not (width % other and other % width) for other in others)


def _is_linear(part: _Part) -> bool:
    return part.size == 1 and not part.first.is_convolution and not part.first.last_weights


def _mark_pairs(members: list[_Part]) -> None:
    """Exactly two linear layers that narrow one input are outputs, though they may be read again.

    Such are a latent's mean and variance before a decoder, and a frame beside its stop token.
    """
    lone = [member.first if _is_linear(member) else None for member in members]
    position = 0
    for inputs, group in groupby(lone, key=lambda layer: layer.inputs if layer else None):
        run = list(group)
        position += len(run)
        if inputs is None or len(run) != 2:
            continue
        narrower, wider = sorted(filter(None, run), key=lambda layer: layer.outputs)
        if wider.outputs >= inputs or wider.gives_features:
            continue
        # With only the layer that reads them, they are the gate and input of a feed-forward block.
        is_latent = (
            len(members) > 3
            and narrower.outputs == wider.outputs
            and any(
                wider.outputs in part.reads and part.first.outputs > wider.outputs
                for part in members[position : position + 2]
            )
        )
        if (is_latent and not wider.restores_width) or (
            narrower.is_narrow and 8 * wider.outputs <= inputs
        ):
            narrower.is_paired = wider.is_paired = True


def _mark_routers(node: Node, members: list[_Part]) -> None:
    """A router gives one score to each of a list, or a stack, of experts that share its input."""
    choices: dict[tuple[int, int], _Part | None] = {
        (use.parameter.shape[0], width): None
        for holder in (node, *node.children.values())
        for use in holder.uses
        if use.parameter.ndim == 3 and not (holder.layouts and _has_kernel(holder))
        for width in use.parameter.shape[1:]
    }
    for member in members:
        entries = member.node.children
        if len(entries) > 1 and isinstance(member.node.module, nn.ModuleList | nn.ModuleDict):
            choices.update({(len(entries), width): member for width in member.reads})
    if not choices:
        return
    for member in members:
        for end in member.ends:
            key = next((k for w in member.reads if (k := (end.outputs, w)) in choices), None)
            is_final = node.parent is None and member is members[-1] and len(members) > 2
            if key is None or choices[key] is member or end.outputs == end.inputs or is_final:
                continue
            if end is member.last and end.is_open and not end.gives_features:
                end.assign("guessed_router")
            if experts := choices[key]:  # Those that keep the width add into a stream.
                experts.ends = [each for each in experts.ends if each.outputs not in experts.reads]


def _has_kernel(node: Node) -> bool:
    return any(layout.kernel for layout in node.layouts.values())


class _Siblings:
    """The parts of a module whose `forward` may call them in any order."""

    def __init__(self, node: Node, members: Sequence[_Part]) -> None:
        self.node, self.members = node, members
        self.last_reader: dict[int, int] = {}
        """For each width, the position of the last part that reads it."""
        self.last_lone_reader: dict[int, int] = {}
        """The same, among parts of a single layer."""
        self.unexplained: dict[int, list[int]] = {}
        """The positions that read a width before any part has written it."""
        self.written: set[int] = set()
        self.convolutional = {at: m for at, m in enumerate(members) if m.first.is_convolution}
        for position, member in enumerate(members):
            for width in member.reads:
                self.last_reader[width] = position
                if member.size == 1:
                    self.last_lone_reader[width] = position
                if width not in self.written:
                    self.unexplained.setdefault(width, []).append(position)
            self.written |= member.writes
        self.is_circle = self.written <= self.last_reader.keys()
        """Every width that is written is also read, as in an autoencoder."""

    def unread_ends(self) -> list[Layer]:
        ends = [
            end
            for position, member in enumerate(self.members)
            for end in member.ends
            if not self._is_read(end, position)
        ]
        if not ends and all(member.ends for member in self.members):
            # Something must be the output, so a match was by chance, though not a fused qkv's.
            ends = [
                end
                for position, member in enumerate(self.members)
                for end in member.ends
                if self.last_reader.get(end.outputs, -1) <= position
                and end.outputs != 3 * end.inputs
            ]
        if self.node.parent is None and self._may_start_with_head(ends):
            ends += self.members[0].ends
        return ends

    def _is_read(self, end: Layer, position: int) -> bool:
        member, width = self.members[position], end.outputs
        if end.is_paired:
            return False
        if member.node.is_one_layer:  # Its heads of attention may be averaged on the way out.
            end = min(member.ends, key=lambda each: each.outputs)
            width = end.outputs
        if end.is_narrow:
            return self._is_read_next(end, position)
        if member.size > 1 and self._ends_a_network(end, member):
            # A generator's output is as wide as the input of the discriminator beside it.
            is_read_later = self.last_lone_reader.get(width, -1) > position
            return is_read_later or self._is_read_earlier(width, position, most_layers=1)
        if self.last_reader.get(width, -1) > position:
            return True
        if position + 1 < len(self.members) and (
            end.gives_features or self._is_regrouped(end, position)
        ):
            return True
        return (
            self._is_read_earlier(width, position)
            or self._is_unflattened(end, position)
            or self._is_late_qkv(end, position)
        )

    def _is_late_qkv(self, end: Layer, position: int) -> bool:
        """Whether it triples the width, in an attention that declares its output layer first."""
        first = self.members[0]
        is_square = _is_linear(first) and first.reads == first.writes == {end.inputs}
        is_inner = self.node.parent is not None and position == 1
        return is_inner and is_square and end.outputs == 3 * end.inputs

    def _is_unflattened(self, end: Layer, position: int) -> bool:
        """Whether it widens a latent into the feature map that a convolutional decoder reads."""
        if end.is_convolution or end.outputs < 4 * end.inputs:
            return False
        return any(
            # One that was declared earlier must have an output of its own, unlike an encoder.
            (at > position or (at > 0 and part.last.is_narrow))
            and part.first.inputs > MOST_RAW_CHANNELS
            and end.outputs >= 4 * part.first.inputs
            and end.outputs % part.first.inputs == 0
            for at, part in self.convolutional.items()
        )

    def _ends_a_network(self, end: Layer, member: _Part) -> bool:
        if end is not member.last or end.gives_features:
            return False
        keeps_width = end.outputs == end.inputs or end.outputs in member.reads
        return _is_collection(self.node) or not (keeps_width or end.is_convolution)

    def _is_read_next(self, end: Layer, position: int) -> bool:
        """Few rows match another width by chance, so the very next part must go on from them."""
        if position + 1 == len(self.members):
            return False
        member, following = self.members[position : position + 2]
        if end.outputs not in following.reads:
            return False
        if max(following.writes, default=0) <= end.outputs:
            return not end.is_convolution or end.gives_features
        # What widens again is a low-rank pair, or at the root perhaps a decoder of predictions.
        return member.size == following.size == 1 and self.node.parent is not None

    def _is_read_earlier(self, width: int, position: int, most_layers: int | None = None) -> bool:
        """Whether a head that was declared before its body reads this width."""
        readers = self.unexplained.get(width)
        if not readers or readers[0] >= position:
            return False
        reader = self.members[readers[0]]
        if reader.first.node.inherited_role() == "input":
            return False
        feeds_onward = any(self.last_reader.get(w, -1) > readers[0] for w in reader.writes)
        is_small = reader.size <= (most_layers or reader.size)
        return is_small and not feeds_onward and not self.is_circle

    def _is_regrouped(self, end: Layer, position: int) -> bool:
        """Whether a later part reads it split, flattened, or joined to another output."""
        width = end.outputs
        for wanted, readers in self.unexplained.items():
            # A part that reads the layer's own input may run beside it, or before it.
            if readers[-1] <= position or wanted == end.inputs:
                continue
            rest, reader = wanted - width, self.members[readers[-1]].first
            is_near = not reader.is_convolution or position + 1 in readers[-2:]
            is_reshaped = (
                end.is_convolution and is_near and MOST_RAW_CHANNELS < wanted == reader.inputs
            )
            if (
                rest in self.written
                or rest in self.unexplained
                or (is_reshaped and _divides(width, {wanted}))
            ):
                return True
        # A fused or grouped projection is followed by the one that restores its input's width.
        following = self.members[position + 1 : position + 4]
        wanted_next = {w for part in following if end.inputs in part.writes for w in part.reads}
        # Keys of fewer rows are repeated up to the width that the queries have.
        return _divides(width, {w for w in wanted_next if w <= width or w in self.written})

    def _may_start_with_head(self, ends: list[Layer]) -> bool:
        """When the widths close a circle, the first layer may be the head as well as the last."""
        first, last = self.members[0], self.members[-1]
        if first.size > 1 or ends != [last.last] or first.reads == first.writes:
            return False
        writers = sum(first.reads <= member.writes for member in self.members)
        return first.reads <= last.writes and writers > 1
