"""Lets several models, and parameters that belong to none, be routed as one model."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from .. import compat

ModelsLike = nn.Module | Iterable[nn.Module | Tensor] | Mapping[str, nn.Module | Tensor]


class Models(nn.Module):
    """Its children are separate models. Names start with a member's key, or its position."""

    def __init__(self, members: Mapping[str, nn.Module | Tensor]) -> None:
        super().__init__()
        for key, member in members.items():
            # Not setattr, which refuses keys such as "train" or "a.b".
            if isinstance(member, nn.Module):
                compat.submodules(self)[key] = member
            elif isinstance(member, nn.Parameter):
                compat.own_parameters(self)[key] = member
            else:
                raise TypeError(
                    f"entry {key} of the models is a {type(member).__name__}; pass each as a "
                    "torch.nn.Module or a torch.nn.Parameter"
                )


def as_module(models: ModelsLike) -> nn.Module:
    if isinstance(models, nn.Module):
        return models
    if isinstance(models, Tensor | str | set | frozenset) or not isinstance(models, Iterable):
        raise TypeError(
            "expected the model, a torch.nn.Module, or a list or dict of models and parameters, "
            f"not a {type(models).__name__}"
        )
    pairs = models.items() if isinstance(models, Mapping) else enumerate(models)
    container = Models({str(key): member for key, member in pairs})
    if next(container.children(), None) is None:
        raise TypeError(
            "routing reads the layers that parameters belong to, and got no torch.nn.Module; "
            "pass the model itself rather than its parameters"
        )
    return container
