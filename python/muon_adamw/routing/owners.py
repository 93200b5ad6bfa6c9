"""Routes bare parameters, by finding the live modules that they belong to."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from .. import compat

# The whole models of transformers, diffusers, PEFT and timm have one of these.
_MODEL_METHODS = ("save_pretrained", "get_classifier")


def find_owners(params: Sequence[Tensor]) -> list[nn.Module]:
    """The smallest live modules that hold these parameters, in the order of the parameters.

    A module that holds only a part of what another does, such as a slice of a `Sequential`, is a
    view of that one, and does not count. A library's model is never split: seen alone, the last of
    its blocks would seem to end in a head, as when only adapters or the top layers train.
    """
    positions = {id(parameter): at for at, parameter in enumerate(params)}
    compat.collect_garbage()  # Or a container that nobody refers to would count in some runs.
    owners = _outermost(positions)
    first = {module: min(held) for module, held in owners.items()}
    holders: dict[int, list[set[int]]] = {at: [] for at in first.values()}
    for held in owners.values():
        for at in filter(holders.__contains__, held):
            holders[at].append(held)
    kept = [m for m, held in owners.items() if not any(held < h for h in holders[first[m]])]
    return sorted(kept, key=lambda module: (first[module], type(module).__qualname__))


def _outermost(positions: dict[int, int]) -> dict[nn.Module, set[int]]:
    """Of each module without a parent, the smallest part that holds as much; and what that is."""
    parents: dict[int, list[nn.Module]] = defaultdict(list)
    direct: dict[int, list[int]] = defaultdict(list)
    holders = {}
    for module in compat.live_instances(lambda kind: nn.Module in kind.__mro__):
        parameters, children = compat.members_of(module)
        for child in children:
            parents[id(child)].append(module)
        for key in map(id, parameters):
            if key in positions:
                direct[id(module)].append(positions[key])
                holders[id(module)] = module
    relevant_children: dict[int, dict[int, nn.Module]] = defaultdict(dict)
    for module in (queue := [*holders.values()]):  # It grows by the ancestors.
        for parent in parents[id(module)]:
            relevant_children[id(parent)][id(module)] = module
            if id(parent) not in holders:
                queue.append(holders.setdefault(id(parent), parent))

    def below(module: nn.Module) -> dict[int, nn.Module]:
        found, queue = {id(module): module}, [id(module)]
        for each in filter(relevant_children.__contains__, queue):
            for key, child in relevant_children[each].items():
                if key not in found:
                    found[key] = child
                    queue.append(key)
        return found

    def held_by(modules: dict[int, nn.Module]) -> set[int]:
        return set().union(*filter(None, map(direct.get, modules)))

    roots = [module for key, module in holders.items() if not parents[key]]
    descendants = {id(root): below(root) for root in roots}
    reached = set().union(*descendants.values())
    # A child that refers back to its parent leaves neither without a parent.
    unreached = [module for key, module in holders.items() if key not in reached]
    for module in sorted(unreached, key=_count_modules_first):
        if id(module) not in reached:
            roots.append(module)
            reached.update(descendants.setdefault(id(module), below(module)))

    owners = {}
    shares = sum(map(len, direct.values())) > len(set().union(*direct.values()))
    shares |= max(map(len, map(parents.__getitem__, holders)), default=0) > 1
    for module in roots:
        held, path = held_by(descendants[id(module)]), {id(module): module}
        while True:
            children = [c for key, c in relevant_children[id(module)].items() if key not in path]
            # Two children hold different parameters, unless some are shared.
            candidates = children if shares or len(children) == 1 else ()
            whole = [child for child in candidates if len(held_by(below(child))) == len(held)]
            if len(whole) != 1 or id(module) in below(whole[0]):
                break
            module = path[id(whole[0])] = whole[0]
        owners[next(filter(_is_library_model, reversed(path.values())), module)] = held
    return owners


def _is_library_model(module: nn.Module) -> bool:
    return any(hasattr(type(module), name) for name in _MODEL_METHODS)


def _count_modules_first(module: nn.Module) -> tuple[int, int, str]:
    return -len(list(module.modules())), -len(list(module.children())), type(module).__qualname__
