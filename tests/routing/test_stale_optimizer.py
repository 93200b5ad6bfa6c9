"""After `from_model`, no parameter of the model keeps getting gradients unnoticed."""

import copy
import gc
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from muon_adamw import MuonAdamW, StaleOptimizerError, audit


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 4))


def train(model, optimizer, steps, clear=None):
    for _ in range(steps):
        (clear or optimizer).zero_grad()
        model(torch.ones(2, 4)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def weights(model):
    return copy.deepcopy(model.state_dict())


REPLACEMENTS = {
    "assign=True": lambda model: model.load_state_dict(weights(model), assign=True),
    "get_peft_model": lambda model: get_peft_model(model, LoraConfig(target_modules=["1"])),
}


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("cause", REPLACEMENTS)
def test_an_optimizer_that_would_train_nothing_raises_at_once(cause, is_resumed):
    optimizer = MuonAdamW.from_model(model := network())
    if is_resumed:
        train(model, optimizer, 2)
        optimizer.load_state_dict(optimizer.state_dict())
    REPLACEMENTS[cause](model)
    with pytest.raises(StaleOptimizerError, match=rf"{cause}.*optimizer\.reroute\(model\)"):
        train(model, optimizer, 1)
    optimizer.reroute(model)
    before = weights(model)
    train(model, optimizer, 100)
    trained = {name for name, now in weights(model).items() if not torch.equal(now, before[name])}
    assert trained == {name for name, p in model.named_parameters() if p.requires_grad}


CHANGES = {
    "'0.weight'.*unfrozen": lambda model: model[0].requires_grad_(True),
    "'2.weight'.*in place of": lambda model: model.__setitem__(2, nn.Linear(8, 4)),
    "'3.weight'.*added": lambda model: model.append(nn.Linear(4, 4)),
    "'1.weight'.*assign": REPLACEMENTS["assign=True"],
}


@pytest.mark.parametrize("before", [0, 1, 66])
@pytest.mark.parametrize("clears_model", [False, True])
@pytest.mark.parametrize("message", CHANGES)
def test_a_layer_that_nothing_trains_raises_within_100_steps(message, clears_model, before):
    model = network()
    model[0].requires_grad_(False)
    optimizer = MuonAdamW.from_model(model)
    train(model, optimizer, before)
    CHANGES[message](model)
    with pytest.raises(StaleOptimizerError, match=f"{message}.*reroute"):
        train(model, optimizer, 100, model if clears_model else optimizer)


@pytest.mark.parametrize(
    "build",
    [
        lambda model: (model, MuonAdamW.from_model(nn.DataParallel(model))),
        lambda model: (model, MuonAdamW.from_model([model, nn.Parameter(torch.ones(()))])),
        lambda model: copy.deepcopy((model, MuonAdamW.from_model(model))),
    ],
)
def test_the_model_is_watched_through_a_passing_wrapper_and_in_a_copy(build):
    model, optimizer = build(network())
    gc.collect()
    REPLACEMENTS["assign=True"](model)
    with pytest.raises(StaleOptimizerError):
        train(model, optimizer, 1)


def test_unused_heads_and_gradients_that_were_left_behind_are_fine():
    model = network()
    model(torch.ones(4)).sum().backward()
    model[0].requires_grad_(False)
    optimizer = MuonAdamW.from_model(model)
    model[1].unused = nn.Linear(2, 2)
    optimizer.zero_grad()
    optimizer.step()
    train(model, optimizer, 150)
    assert model[0].weight.grad is not None
    assert optimizer.report().groups[0].steps == 150


def test_a_gan_that_toggles_requires_grad_is_fine():
    generator, critic = gan = nn.ModuleList([network(), network()])
    optimizers = []
    for part in gan:
        gan.requires_grad_(False)
        part.requires_grad_(True)
        optimizers.append(MuonAdamW.from_model(gan))
    for step in range(150):
        for sign, part, optimizer in zip((1, -1), gan, optimizers, strict=True):
            gan.requires_grad_(step % 3 == 0)
            part.requires_grad_(True)
            optimizer.zero_grad()
            (sign * critic(generator(torch.ones(4))).tanh().mean()).backward()
            optimizer.step()
    assert [each.report().groups[0].steps for each in optimizers] == [150, 150]


def test_a_parameter_is_fine_while_another_optimizer_or_the_user_trains_it():
    model = network()
    model[:2].requires_grad_(False)
    optimizer = MuonAdamW.from_model(model)
    model.requires_grad_(True)
    other = torch.optim.SGD(model[0].parameters(), lr=0)

    def train_by_hand(steps):
        for _ in range(steps):
            train(model, optimizer, 1, model)
            for p in model[1].parameters():
                p.data -= 0.01 * p.grad

    train_by_hand(100)
    del other
    with pytest.raises(StaleOptimizerError, match=r"taken: '0\.weight', '0\.bias'\. "):
        train_by_hand(100)


def test_an_excluded_sparse_embedding_is_left_to_the_user():
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), network())
    model(torch.arange(5)).sum().backward()
    with pytest.raises(RuntimeError, match=r"sparse gradient.*'exclude'"):
        MuonAdamW.from_model(model).step()
    optimizer = MuonAdamW.from_model(model, overrides={nn.Embedding: "exclude"})
    table = model[0].weight.clone()
    for _ in range(100):
        model.zero_grad()
        model(torch.arange(5)).sum().backward()
        optimizer.step()
    assert torch.equal(model[0].weight, table)
    assert audit(model, optimizer) == []
    assert "0.weight" not in optimizer.reroute(model)


def test_the_optimizer_keeps_no_module_alive():
    optimizer = MuonAdamW.from_model(model := network())
    train(model, optimizer, 1)
    layer = weakref.ref(model[0])
    del model
    assert layer() is None
    optimizer.zero_grad()
    optimizer.step()


def test_a_frozen_layer_may_be_probed_now_and_then():
    model = network()
    model[0].requires_grad_(False)
    optimizer = MuonAdamW.from_model(model)
    for _ in range(6):
        model[0].requires_grad_(True).zero_grad()
        model(torch.ones(4)).sum().backward()
        model[0].requires_grad_(False)
        train(model, optimizer, 40)
    assert optimizer.report().groups[0].steps == 240


def test_a_clamp_does_not_pass_for_training():
    model = network()
    model[0].requires_grad_(False)
    optimizer = MuonAdamW.from_model(model)
    model.requires_grad_(True)
    optimizer.register_step_post_hook(
        lambda *_: [p.data.clamp_(-0.01, 0.01) for p in model.parameters()]
    )
    with pytest.raises(StaleOptimizerError, match=r"'0\.weight'"):
        train(model, optimizer, 100)


def test_an_optimizer_left_with_the_original_of_a_copy_warns():
    optimizer = MuonAdamW.from_model(model := network())
    with pytest.warns(RuntimeWarning, match="trained nothing.*deepcopy"):
        train(copy.deepcopy(model), optimizer, 10)


def test_a_parameter_that_changes_sides_keeps_its_master_weight():
    optimizer = MuonAdamW.from_model(model := network().bfloat16())
    model(torch.ones(4).bfloat16()).sum().backward()
    optimizer.step()
    master = optimizer.state[model[1].weight]["master_weight"]
    optimizer.reroute(model, overrides={"1.weight": "adamw"})
    optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(optimizer.state[model[1].weight]["master_weight"], master)
