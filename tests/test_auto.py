"""`AutoMuonAdamW` takes AdamW's place."""

import copy
import gc
import inspect
import io
import logging
import pickle
import weakref

import pytest
import torch
from runs import assert_same, params_of, snapshot, train
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from muon_adamw import AutoMuonAdamW, MuonAdamW, RoutingError, route

pytestmark = pytest.mark.filterwarnings("error:AutoMuonAdamW")
HIDDEN = {"1.weight", "2.weight_ih", "2.weight_hh"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 8), nn.GRUCell(8, 8), nn.Linear(8, 3))


def on_muon(model, optimizer):
    """What a step does, whatever the optimizer says."""
    train(optimizer, [0])
    named = model.named_parameters()
    return {name for name, p in named if "momentum_buffer" in optimizer.state.get(p, ())}


def decay_groups(model):
    matrices, others = (
        [p for p in model.parameters() if (p.ndim > 1) == is_it] for is_it in (1, 0)
    )
    return [{"params": others, "weight_decay": 0.0, "tag": "flat"}, {"params": iter(matrices)}]


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_it_has_adamws_signature_and_defaults():
    ours, theirs = (inspect.signature(c).parameters for c in (AutoMuonAdamW, torch.optim.AdamW))
    for (name, expected), found in zip(theirs.items(), ours.values(), strict=False):
        assert (found.name, found.default, found.kind) == (name, expected.default, expected.kind)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("given", [nn.Module.parameters, nn.Module.named_parameters, decay_groups])
def test_it_steps_as_from_model_does_with_the_users_settings(backend, given, dtype, caplog):
    model, twin = network().to(dtype), network().to(dtype)
    settings = {"lr": 0.01, "betas": (0.8, 0.99), "weight_decay": 0.2, "ns_backend": backend}
    with caplog.at_level(logging.INFO, "muon_adamw"):
        optimizer = AutoMuonAdamW(given(model), fused=True, foreach=False, **settings)
    assert caplog.messages == ["AutoMuonAdamW: 432 elements on Muon, 137 on AdamW"]
    overrides = {} if given is decay_groups else {"*": {"weight_decay": 0.2}}
    strict = MuonAdamW.from_model(
        twin, overrides=overrides, lr_scale="graft_adamw", momentum=0.8, **settings
    )
    for _ in range(3):
        for p, other in zip(model.parameters(), twin.parameters(), strict=True):
            p.grad = other.grad = torch.randn_like(p)
        optimizer.step()
        strict.step()
    tolerance = {} if backend == "torch" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **tolerance)


def test_the_groups_stay_the_users():
    groups = decay_groups(model := network())
    optimizer = AutoMuonAdamW(groups, track_updates=True)
    assert all(a is b for a, b in zip(optimizer.param_groups, groups, strict=True))
    assert [len(group["params"]) for group in groups] == [4, 5]
    assert groups[0]["tag"] == "flat"
    torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 2, lambda _: 0.5])
    assert on_muon(model, optimizer) == HIDDEN
    records = [(g.name, g.lr, g.numel, g.update_ratio > 0) for g in optimizer.report().groups]
    assert records == [
        ("group_0.adamw", 2e-3, 59, True),
        ("group_1.muon", 5e-4, 432, True),
        ("group_1.adamw", 5e-4, 78, True),
    ]
    assert optimizer.routing["2.weight_hh"].matrices == [(8, 8)] * 3
    assert optimizer.routing["3.weight"].reason == route(model)["3.weight"].reason
    assert not optimizer.routing["1.bias"].decay


def test_momentum_follows_betas_under_a_cycle_unless_it_is_given():
    def momentum_after_two_steps(**options):
        optimizer = AutoMuonAdamW((model := network()).parameters(), **options)
        optimizer.param_groups[0]["betas"] = (0.5, 0.9)
        for _ in range(2):
            model[1].weight.grad = torch.ones(8, 6)
            optimizer.step()
        return float(optimizer.state[model[1].weight]["momentum_buffer"][0, 0])

    assert (momentum_after_two_steps(), momentum_after_two_steps(momentum=0.25)) == (1.5, 1.25)


def test_frozen_parameters_train_once_they_get_gradients_and_may_be_of_any_type():
    model = network().requires_grad_(False)
    model[0].codes = nn.Parameter(torch.zeros(4, 4, dtype=torch.uint8), requires_grad=False)
    optimizer = AutoMuonAdamW(model.parameters(), track_updates=True)
    model[1].weight.grad = torch.ones_like(model[1].requires_grad_().weight)
    optimizer.step()
    assert "momentum_buffer" in optimizer.state[model[1].weight]
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))


def test_an_added_group_is_routed_within_the_whole_model_and_a_named_algorithm_is_kept():
    model = network()
    optimizer = AutoMuonAdamW([{"params": model[3].weight, "algorithm": "muon"}, {"params": []}])
    optimizer.add_param_group({"params": model[:2].parameters(), "lr": 0.1})
    assert on_muon(model, optimizer) == {"1.weight", "3.weight"}
    before = optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match="given twice"):
        optimizer.add_param_group({"params": model.parameters()})
    assert optimizer.state_dict()["param_groups"] == before


def in_a_cycle(model):
    (wrapper := nn.ModuleList([model[3], model[1]])).append(nn.Linear(2, 2))
    wrapper.cycle = [wrapper]


SURROUNDINGS = {
    "a copy": copy.deepcopy,
    "slices": lambda model: [model[:2], model[1:3]],
    "wrappers": lambda model: [nn.DataParallel(model), nn.Sequential(model, nn.Linear(3, 3))],
    "the same layers": lambda model: nn.Sequential(*model),
    "garbage": in_a_cycle,
    "a back reference": lambda model: model[1].add_module("parent", model),
    "half-built": lambda _: nn.Linear.__new__(nn.Linear),
}


@pytest.mark.parametrize("others", SURROUNDINGS)
def test_other_modules_in_memory_change_nothing(others):
    model = network()
    _kept = SURROUNDINGS[others](model)
    assert on_muon(model, AutoMuonAdamW(model.parameters())) == HIDDEN


def test_several_models_are_routed_apart_and_adamw_takes_what_they_disagree_on():
    first, second = network(), nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 8))
    second[2] = first[1]
    loose = nn.Parameter(torch.ones(2, 2))
    optimizer = AutoMuonAdamW([*first.parameters(), *second[:2].parameters(), loose])
    assert on_muon(first, optimizer) == HIDDEN - {"1.weight"}
    assert "1.weight" in on_muon(second, optimizer)
    assert "exp_avg" in optimizer.state[loose]


def test_it_keeps_no_module_alive():
    gc.disable()
    try:
        layers = list(map(weakref.ref, (model := network()).modules()))
        optimizer = AutoMuonAdamW(model.parameters())
        del model
        assert [layer() for layer in layers] == [None] * 5
    finally:
        gc.enable()
    assert optimizer.routing["1.weight"].algorithm == "muon"


def test_a_whole_model_never_goes_to_adamw_in_silence():
    with pytest.warns(UserWarning, match="no module.*model=") as caught:
        AutoMuonAdamW([nn.Parameter(torch.ones(3, 3))])
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="no hidden matrix"):
        AutoMuonAdamW((probe := nn.Linear(4, 2)).parameters())
    AutoMuonAdamW([probe.bias])
    model = network()
    gc.freeze()  # For good, as frozen_heap.py does before each module.
    with pytest.warns(UserWarning, match="model="):
        AutoMuonAdamW(model.parameters())
    assert on_muon(model, AutoMuonAdamW(model.parameters(), model=model)) == HIDDEN


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"differentiable": True}, ValueError, "differentiable=True.*torch.optim.AdamW"),
        ({"overrides": {"1.*": {"lr": 0.1}}}, RoutingError, "put other options in a group"),
        ({"overrides": {"7.*": "muon"}}, RoutingError, "matches no parameter"),
        ({"muon_transposed": True}, TypeError, "overrides="),
        ({"betas": (0.9, 1.0)}, ValueError, "betas"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_reason(options, error, message):
    model = network()
    with pytest.raises(error, match=message):
        AutoMuonAdamW(model.parameters(), **options)


def test_routes_go_by_position_when_a_library_replaces_the_tensors():
    optimizer, sharded = AutoMuonAdamW((model := network()).parameters()), network()
    optimizer.param_groups[0]["params"] = list(sharded.parameters())
    assert on_muon(sharded, optimizer) == HIDDEN
    optimizer.param_groups[0]["params"] = list(model[:3].parameters())
    with pytest.raises(ValueError, match=r"routed with 9.*now has 7.*reroute.*ZeRO"):
        train(optimizer, [0])
    optimizer.reroute(overrides={"2.weight_hh": "adamw"})
    assert "1.weight" in on_muon(model, optimizer)
    assert "exp_avg" in optimizer.state[model[2].weight_hh]


def by_checkpoint(original, model, optimizer):
    optimizer.load_state_dict(through_a_file(original.state_dict()))
    return optimizer


@pytest.mark.parametrize(
    "resume", [by_checkpoint, lambda original, *_: pickle.loads(pickle.dumps(original))]
)
def test_a_resume_takes_the_checkpoints_routing_and_is_bit_identical(resume):
    model, twin = network(), network()
    overrides = {"1.weight": "adamw", "3.weight": {"muon_split_sizes": (1, 2)}}
    original = train(AutoMuonAdamW(decay_groups(model), overrides=overrides), range(2))
    twin.load_state_dict(model.state_dict())
    resumed = resume(original, twin, AutoMuonAdamW(decay_groups(twin), lr=9.0))
    assert_same(snapshot(train(resumed, [2])), snapshot(train(original, [2])))
    assert resumed.routing["3.weight"].matrices == [(1, 8), (2, 8)]
    assert resumed.routing["1.weight"].algorithm == "adamw"


@pytest.mark.parametrize("is_flattened", [False, True])
def test_torchtitans_convention_builds_and_resumes(is_flattened):
    def build():
        names, params = zip(*(model := network()).named_parameters(), strict=True)
        group = {"params": list(params), "param_names": list(names)}
        settings = {"betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
        return model, AutoMuonAdamW([group], lr=8e-4, fused=True, foreach=False, **settings)

    options = StateDictOptions(flatten_optimizer_state_dict=is_flattened)
    (model, original), (twin, resumed) = build(), build()
    saved = get_optimizer_state_dict(model, train(original, range(2)), options=options)
    assert get_optimizer_state_dict(twin, resumed, options=options).keys() == saved.keys()
    twin.load_state_dict(model.state_dict())
    set_optimizer_state_dict(twin, resumed, through_a_file(saved), options=options)
    assert_same(snapshot(train(resumed, [2])), snapshot(train(original, [2])))


def test_a_checkpoint_that_does_not_fit_names_the_group_and_changes_nothing():
    saved = train(AutoMuonAdamW(decay_groups(model := network())), [0]).state_dict()
    with pytest.raises(ValueError, match=r"\('auto', 4\), \('auto', 5\).*\('auto', 9\)"):
        AutoMuonAdamW(model.parameters()).load_state_dict(saved)
    saved["state"][8]["exp_avg"] = torch.ones(2)
    with pytest.raises(ValueError, match=r"group 1: .*exp_avg has shape"):
        (optimizer := AutoMuonAdamW(decay_groups(model))).load_state_dict(saved)
    assert not optimizer.state


def test_adamws_checkpoint_loads_on_request_as_its_state_is_adopted():
    model, twin = network(), network()
    old = train(torch.optim.AdamW(decay_groups(model), lr=0.05), range(2))
    twin.load_state_dict(model.state_dict())
    loaded, adopted = AutoMuonAdamW(decay_groups(twin)), AutoMuonAdamW(decay_groups(model), lr=0.05)
    with pytest.raises(ValueError, match="reset_muon=True"):
        loaded.load_state_dict(old.state_dict())
    loaded.load_state_dict(through_a_file(old.state_dict()), reset_muon=True)
    adopted.adopt_state(old, reset_muon=True)
    assert_same(snapshot(train(loaded, [2]))[0], snapshot(train(adopted, [2]))[0])
    assert loaded.state[params_of(loaded)[0]]["step"] == 3


def test_rerouting_to_another_geometry_restarts_only_that_parameter():
    optimizer = train(AutoMuonAdamW((model := network()).parameters()), [0])
    optimizer.reroute(overrides={"1.weight": {"muon_split_sizes": (4, 4)}})
    assert [name for name, p in model.named_parameters() if p not in optimizer.state] == [
        "1.weight"
    ]
    assert on_muon(model, optimizer) == HIDDEN


def test_a_second_model_can_be_added_though_it_renames_what_the_overrides_matched():
    first, second = network(), network()
    optimizer = AutoMuonAdamW(first.parameters(), overrides={"1.weight": "adamw"})
    with pytest.warns(UserWarning, match=r"without the overrides \['1.weight'\]"):
        optimizer.add_param_group({"params": second.parameters()})
    assert on_muon(first, optimizer) == HIDDEN - {"1.weight"}
    assert on_muon(second, optimizer) == HIDDEN


@pytest.mark.parametrize("options", [{}, {"lr_scale": "spectral"}])
def test_its_defaults_build_another_like_it(options):
    defaults = AutoMuonAdamW((model := network()).parameters(), lr=0.3, **options).defaults
    assert defaults["muon_lr_scale"] == options.get("lr_scale", "graft_adamw")
    assert AutoMuonAdamW(model.parameters(), **defaults).defaults == defaults


def test_a_container_that_nobody_refers_to_does_not_join_two_models():
    generator = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 6))
    critic = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 1))
    gc.disable()
    try:
        both = nn.Sequential(generator, critic)
        both.cycle = [both]
        del both
        optimizer = AutoMuonAdamW([*generator.parameters(), *critic.parameters()])
    finally:
        gc.enable()
    assert on_muon(generator, optimizer) == {"0.weight"}


def test_the_model_that_was_given_still_counts_for_added_groups_and_reroute():
    model = nn.Sequential(network()[:2], network()[2:])
    optimizer = AutoMuonAdamW(model[0].parameters(), model=model)
    optimizer.add_param_group({"params": model[1][0].parameters()})
    hidden = {"0.1.weight", "1.2.weight_ih", "1.2.weight_hh"}
    assert on_muon(model, optimizer) == hidden
    optimizer.reroute()
    assert on_muon(model, optimizer) == hidden


def test_a_replaced_head_and_its_successor_both_show_in_the_routing():
    optimizer = AutoMuonAdamW((model := network()).parameters())
    model[3] = nn.Linear(8, 5)
    optimizer.add_param_group({"params": model[3].parameters()})
    assert sum(name.startswith("3.weight") for name in optimizer.routing) == 2


def test_bare_matrices_bring_a_warning_beside_other_groups_and_when_added():
    vectors = {"params": [nn.Parameter(torch.ones(3))], "algorithm": "adamw"}
    with pytest.warns(UserWarning, match="no module"):
        optimizer = AutoMuonAdamW([{"params": [nn.Parameter(torch.ones(3, 3))]}, vectors])
    with pytest.warns(UserWarning, match="no module"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3, 3))]})


def test_a_group_that_a_wrapper_appends_by_itself_trains():
    model = network()
    optimizer = AutoMuonAdamW(model[2:].parameters())
    optimizer.param_groups.append(optimizer.defaults | {"params": list(model[:2].parameters())})
    assert on_muon(model, optimizer) == HIDDEN


def test_a_checkpoint_loads_with_or_without_a_wrappers_prefix():
    saved = train(AutoMuonAdamW((model := network()).named_parameters()), [0]).state_dict()
    optimizer = AutoMuonAdamW(nn.DataParallel(model).named_parameters())
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"], saved["state"])


def test_a_skipped_step_names_a_parameter_that_came_without_a_name():
    model = network()
    optimizer = AutoMuonAdamW(model.parameters(), model=model)
    model[1].weight.grad = torch.full((8, 6), torch.nan)
    with pytest.warns(RuntimeWarning, match=r"parameter 1 \('1.weight'\)"):
        optimizer.step()
