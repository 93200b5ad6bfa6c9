"""Routing of plain PyTorch modules."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

from muon_adamw import Layout, RoutingError, register_rule, route


def holding(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, nn.Parameter(member) if torch.is_tensor(member) else member)
    return module


def hidden(layer):
    """The routing of `layer`, named "1", between an input layer and a head."""
    return route(nn.Sequential(nn.Conv1d(3, 5, 2), layer, nn.Linear(7, 3)))


def decisions(routing):
    return {name: (r.algorithm, r.decay, r.matrices, r.reason) for name, r in routing.items()}


def test_worked_example_of_the_totals():
    model = nn.Sequential(
        nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4, bias=False)
    )
    routing = route(model)
    assert routing.numel == {"muon": 32, "adamw": 52}
    assert [g["logical_group"] for g in routing.param_groups] == [
        "muon_decay",
        "adamw_decay",
        "adamw_no_decay",
    ]
    assert [g.get("weight_decay") for g in routing.param_groups] == [None, None, 0.0]


@pytest.mark.parametrize("order", [("embed", "head"), ("head", "embed")])
def test_a_tied_head_adds_nothing(order):
    layers = {"embed": nn.Embedding(10, 4), "head": nn.Linear(4, 10, bias=False)}
    layers["head"].weight = layers["embed"].weight
    routing = route(nn.ModuleDict([(name, layers[name]) for name in order]))
    assert routing.numel == {"muon": 0, "adamw": 40}
    assert routing["head.weight"] is routing["embed.weight"]
    assert routing["head.weight"].reason == "embedding"
    assert len(routing) == 1


@pytest.mark.parametrize(
    ("layer", "name", "matrices"),
    [
        (nn.Linear(8, 6), "weight", [(6, 8)]),
        (nn.Conv2d(8, 256, 3), "weight", [(256, 72)]),
        (nn.Conv3d(8, 6, 2, groups=2), "weight", [(3, 32)] * 2),
        (nn.ConvTranspose2d(8, 6, 3, groups=2), "weight", [(4, 27)] * 2),
        (nn.MultiheadAttention(8, 2), "in_proj_weight", [(8, 8)] * 3),
        (nn.MultiheadAttention(8, 2, kdim=5), "k_proj_weight", [(8, 5)]),
        (nn.LSTM(5, 8, 2, bidirectional=True), "weight_ih_l1_reverse", [(8, 16)] * 4),
        (nn.LSTM(5, 8, proj_size=3), "weight_hr_l0", [(3, 8)]),
        (nn.GRU(5, 8), "weight_hh_l0", [(8, 8)] * 3),
        (nn.GRUCell(5, 8), "weight_ih", [(8, 5)] * 3),
    ],
)
def test_hidden_layers_go_to_muon(layer, name, matrices):
    found = hidden(layer)[f"1.{name}"]
    assert (found.algorithm, found.decay, found.matrices) == ("muon", True, matrices)


@pytest.mark.parametrize(
    ("layer", "decay", "reason"),
    [
        (nn.Conv2d(8, 8, 3, groups=8), True, "depthwise convolution"),
        (nn.Conv2d(8, 16, 3, groups=8), True, "depthwise convolution"),
        (nn.ConvTranspose2d(8, 16, 3, groups=8), True, "depthwise convolution"),
        (nn.EmbeddingBag(9, 4), True, "embedding"),
        (nn.Linear(8, 1), True, "vector"),
        (nn.LayerNorm((8, 16)), False, "gain"),
        (holding(weight=torch.ones(8, 1, 1)), False, "vector"),
        (holding(weight=torch.ones(())), False, "vector"),
        (holding(weight=torch.ones(4, 16, 32)), True, "unknown role"),
    ],
)
def test_other_weights_go_to_adamw(layer, decay, reason):
    found = hidden(layer)["1.weight"]
    assert (found.algorithm, found.decay, found.matrices, found.reason) == (
        "adamw",
        decay,
        [],
        reason,
    )


def test_names_do_not_decide():
    model = holding(
        a=nn.Embedding(9, 4), lm_head=nn.Linear(4, 6), embed_norm=nn.Linear(6, 5), z=nn.Linear(5, 2)
    )
    routing = route(model)
    assert [routing[f"{name}.weight"].algorithm for name, _ in model.named_children()] == [
        "adamw",
        "muon",
        "muon",
        "adamw",
    ]
    assert routing["z.weight"].reason == "output head (a guess)"


def test_only_the_first_convolution_reads_raw_input():
    head = nn.Conv2d(8, 2, 1)
    routing = route(nn.Sequential(nn.BatchNorm2d(8), nn.Conv2d(8, 3, 3), nn.Conv2d(3, 8, 3), head))
    assert (routing["1.weight"].reason, routing["2.weight"].algorithm) == ("input layer", "muon")
    routing = route(nn.Sequential(nn.Embedding(9, 8), nn.Conv2d(8, 8, 3), head))
    assert routing["1.weight"].algorithm == "muon"


def test_a_hidden_size_that_equals_the_vocabulary_makes_no_head():
    def block():
        return holding(
            qkv=nn.Linear(8, 24), out=nn.Linear(8, 8), up=nn.Linear(8, 32), down=nn.Linear(32, 8)
        )

    model = holding(
        head=nn.Linear(8, 32),
        tokens=nn.Embedding(32, 8),
        positions=nn.Embedding(24, 8),
        blocks=nn.ModuleList([block(), block()]),
    )
    routing = route(model)
    assert routing["head.weight"].reason == "output head"
    assert routing.numel["muon"] == 2 * 8 * (24 + 8 + 32 + 32)


def test_the_end_of_a_repeated_block_is_no_head_unless_it_cannot_be_residual():
    blocks = (holding(up=nn.Linear(4, 8), down=nn.Linear(8, 4)) for _ in range(2))
    assert route(nn.Sequential(*blocks)).numel["muon"] == 4 * 32
    chains = (nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)) for _ in range(2))
    assert route(nn.Sequential(*chains))["1.1.weight"].reason == "output head (a guess)"


def test_a_linear_layer_that_scores_experts_is_a_router():
    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    routing = hidden(holding(chooser=nn.Linear(8, 3), experts=experts))
    assert routing["1.chooser.weight"].reason == "expert router"
    assert routing.numel["muon"] == 3 * 64


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("wrap", "direction", "gain"),
    [
        (
            parametrizations.weight_norm,
            "parametrizations.weight.original1",
            "parametrizations.weight.original0",
        ),
        (parametrizations.spectral_norm, "parametrizations.weight.original", None),
        (nn.utils.weight_norm, "weight_v", "weight_g"),
        (nn.utils.spectral_norm, "weight_orig", None),
        (lambda layer: prune.identity(layer, "weight"), "weight_orig", None),
    ],
)
def test_a_reparametrized_weight_keeps_its_owner(wrap, direction, gain):
    layer = wrap(nn.Conv1d(8, 6, 3))
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    routing = hidden(layer)
    assert routing[f"1.{direction}"].matrices == [(6, 24)]
    assert gain is None or (routing[f"1.{gain}"].reason, routing[f"1.{gain}"].decay) == (
        "gain",
        False,
    )
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_wrappers_change_neither_routes_nor_names():
    model = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 6), nn.Linear(8, 9))
    expected = decisions(route(model, per_head=True))
    model[1].self_attn = checkpoint_wrapper(model[1].self_attn)
    model[2] = torch.compile(model[2], backend="eager")
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    routing = route(wrapped, per_head=True)
    assert decisions(routing) == expected
    assert all(name in routing for name, _ in wrapped.named_parameters())


def test_a_module_may_be_shared_or_refer_to_its_parent():
    shared = nn.Linear(4, 4, bias=False)
    model = nn.Sequential(shared, shared, nn.Linear(4, 2))
    shared.owner = model
    assert route(model)["1.weight"].names == ["0.weight", "1.weight"]


def test_frozen_parameters_are_left_out():
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2).requires_grad_(False))
    routing = route(model)
    assert list(routing) == ["0.weight", "0.bias"]
    assert routing["0.weight"].algorithm == "muon"


def test_models_that_cannot_be_routed_say_what_to_do():
    with pytest.raises(RoutingError, match="no trainable parameter; unfreeze"):
        route(nn.Linear(4, 4).requires_grad_(False))
    with pytest.raises(RoutingError, match="Run one batch"):
        route(nn.LazyLinear(4))
    with pytest.raises(TypeError, match="pass the model itself"):
        route(nn.Linear(4, 4).parameters())
    partitioned = nn.Linear(4, 4)
    partitioned.weight.ds_id = 0
    with pytest.raises(RoutingError, match=r"ZeRO-3.*fully_shard"):
        route(partitioned)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.ones(4, 16, 32))
        self.fused = nn.Conv1d(8, 12, 1)
        self.table = nn.Linear(8, 8)


def test_a_registered_rule_covers_subclasses_until_it_is_removed():
    class Special(Mixer):
        pass

    rule = {"stack": Layout(transposed=True), "fused": Layout((8, 4)), "table": "embedding"}
    with register_rule(Mixer, lambda module: rule):
        routing = hidden(Special())
    assert routing["1.stack"].matrices == [(32, 16)] * 4
    assert routing["1.fused.weight"].matrices == [(8, 8), (4, 8)]
    assert (routing["1.table.weight"].reason, routing["1.table.bias"].reason) == (
        "embedding",
        "bias",
    )
    assert hidden(Special())["1.stack"].reason == "unknown role"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            {"fused": Layout(5)},
            r'"1.fused.weight" does not fit.*12 rows do not divide by 5.*override',
        ),
        ({"fused": Layout((8, 8))}, "sums to 16"),
        ({"fuse": Layout(2)}, "names 'fuse', which it lacks.*'fused'"),
        ({"stack": "muon"}, r'the role "muon"; use one of.*"hidden"'),
    ],
)
def test_a_wrong_rule_is_an_error(rule, message):
    with register_rule(Mixer, rule), pytest.raises(RoutingError, match=message):
        hidden(Mixer())


def test_per_head_cuts_attention_and_warns_when_it_cannot():
    routing = route(nn.TransformerEncoderLayer(8, 2, 6), per_head=True)
    assert routing["self_attn.in_proj_weight"].matrices == [(4, 8)] * 6
    assert routing["self_attn.out_proj.weight"].matrices == [(8, 8)]
    with pytest.warns(UserWarning, match="changed nothing"):
        route(nn.Linear(4, 4), per_head=True)


def test_the_table_folds_layers_and_keeps_names_as_text():
    blocks = nn.ModuleList(nn.Linear(4, 8, bias=False) for _ in range(3))
    routing = route(holding(blocks=blocks, **{"<b>\x1b[2J": nn.Linear(8, 2, bias=False)}))
    text, html = str(routing), routing._repr_html_()
    assert text.splitlines()[2].split() == ["blocks.*.weight", "3", "8×4", "96", "hidden", "matrix"]
    assert "Optimizer state: 516 B (AdamW alone: 912 B)" in text
    assert "\x1b" not in text + html
    assert "&lt;b&gt;" in html
    assert "<b>" not in html
