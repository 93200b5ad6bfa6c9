import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from muon_adamw import RoutingError, route


def build():
    model = nn.Module()
    model.embed = nn.Embedding(10, 4)
    model.blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(4, 12), nn.LayerNorm(12)) for _ in range(2)
    )
    model.conv = nn.Conv1d(12, 12, 3, groups=12)
    model.stack = nn.Parameter(torch.ones(4, 16, 32))
    model.head = nn.Linear(12, 10)
    return model


def group_of(routing, name):
    return next(group for group in routing.param_groups if name in group["param_names"])


@pytest.mark.parametrize(
    "key",
    [
        lambda m: "blocks.*",
        lambda m: nn.Sequential,
        lambda m: m.blocks[1],
        lambda m: m.blocks[1][0].weight,
    ],
)
def test_every_kind_of_key(key):
    model = build()
    routing = route(model, overrides={key(model): "adamw"})
    assert (routing["blocks.1.0.weight"].algorithm, routing["blocks.1.0.weight"].reason) == (
        "adamw",
        "override",
    )
    assert routing["head.weight"].reason == "output head"


def test_moving_to_muon_keeps_the_geometry_and_leaves_vectors():
    routing = route(build(), overrides={"*": {"algorithm": "muon", "lr": 0.02}})
    assert routing["stack"].matrices == [(16, 32)] * 4
    assert routing["conv.weight"].matrices == [(1, 3)] * 12
    assert group_of(routing, "head.weight")["lr"] == 0.02
    assert routing["head.bias"].algorithm == "adamw"
    assert "lr" not in group_of(routing, "head.bias")


def test_geometry_options_ask_for_muon():
    routing = route(
        build(), overrides={"stack": {"muon_split_sizes": (24, 8), "muon_transposed": True}}
    )
    assert routing["stack"].matrices == [(24, 16), (8, 16)] * 4


def test_decay_can_be_changed_both_ways_and_later_entries_win():
    overrides = {
        "*": {"weight_decay": 0.0},
        "*.bias": {"weight_decay": 0.3},
        "stack": "adamw_decay",
    }
    routing = route(build(), overrides=overrides)
    assert group_of(routing, "blocks.0.0.weight")["logical_group"] == "muon_no_decay"
    assert (group_of(routing, "head.bias")["weight_decay"], routing["head.bias"].decay) == (
        0.3,
        True,
    )
    assert "weight_decay" not in group_of(routing, "stack")


def test_the_advice_on_unknown_matrices_works_as_given():
    assert 'overrides={"stack": "muon"}' in route(build()).advice
    assert route(build(), overrides={"stack": "muon"}).advice is None
    assert route(build(), overrides={"stack": "adamw"}).advice is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"haed.weight": "muon"}, "matches no parameter.*Did you mean 'head.weight'"),
        ({"*.embeds.*": "muon", "x": "muon"}, r"(?s)Did you mean 'embed.weight'.*'x' matches no"),
        ({nn.LSTM: "muon"}, "LSTM matches no parameter.*Embedding"),
        ({nn.Parameter(torch.ones(2)): "muon"}, "another copy of the model"),
        ({"stack": "sgd"}, "asks for 'sgd'. Give one of 'muon'"),
        ({"stack": {"algorithm": "sgd"}}, "Use 'muon' or 'adamw'"),
        ({"stack": {"params": []}}, "routing fills in"),
        ({"stack": {"algorithm": "adamw", "muon_shape": (64, 32)}}, "has no matrices"),
        ({"stack": {"muon_shape": (3, 5)}}, '"stack" does not fit.*2048 elements'),
        ({"stack": {"muon_shape": (-1, 32)}}, "positive integers"),
        ({"head.bias": "muon"}, "not a matrix"),
    ],
)
def test_a_wrong_override_is_an_error(overrides, message):
    with pytest.raises(RoutingError, match=message):
        route(build(), overrides=overrides)


_GLOBS = st.sampled_from(["*", "blocks.*", "*.weight", "head.*", "stack", "blocks.0.*"])
_CHOICES = st.sampled_from(["muon", "adamw", "muon_no_decay", {"lr": 1.0}, {"weight_decay": 0.2}])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.dictionaries(_GLOBS, _CHOICES), st.sets(st.integers(1, 13)))
def test_every_trainable_parameter_is_in_one_group(overrides, frozen):
    model = build()
    for index, parameter in enumerate(model.parameters()):
        parameter.requires_grad_(index not in frozen or parameter.ndim > 1)
    groups = route(model, overrides=overrides).param_groups
    held = [(n, id(p)) for g in groups for n, p in zip(g["param_names"], g["params"], strict=True)]
    assert sorted(held) == sorted(
        (n, id(p)) for n, p in model.named_parameters() if p.requires_grad
    )
    assert all(group["params"] for group in groups)
    assert all(
        (group.get("weight_decay") == 0) == group["logical_group"].endswith("no_decay")
        for group in groups
    )
