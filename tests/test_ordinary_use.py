"""What PyTorch's optimizers accept, and what the tools around them expect."""

import io

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf
from runs import adamw, assert_same, hybrid, muon, parameter, params_of, snapshot, train
from torch import nn

from muon_adamw import MuonAdamW, audit


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.GRUCell(4, 4), nn.Linear(4, 2))


def test_lightning_logs_the_learning_rate_of_every_group(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return self.network(batch).sum()

        def configure_optimizers(self):
            return MuonAdamW.from_model(self, 0.01, adamw_lr=0.001)

    monitor, logger = LearningRateMonitor("step"), CSVLogger(tmp_path)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=2, callbacks=[monitor], logger=logger, **quiet
    )
    trainer.fit(Module(), torch.ones(2, 3, 4))
    assert {name.partition("/")[2]: seen[0] for name, seen in monitor.lrs.items()} == {
        "muon_decay.0": 0.01,
        "muon_decay.1": 0.01,
        "adamw_decay": 0.001,
        "adamw_no_decay": 0.001,
    }
    logical = [group["logical_group"] for group in trainer.optimizers[0].param_groups]
    assert logical == ["muon_decay", "muon_decay", "adamw_decay", "adamw_no_decay"]


def test_groups_hold_only_plain_values():
    config = OmegaConf.create({"betas": [0.8, 0.9], "ns_coefficients": [[1.5, -0.5, 0]] * 5})
    optimizer = hybrid(**config, lr=np.float32(0.5), lr_scale=np.str_("none"))
    live = [{**group, "params": None} for group in optimizer.param_groups]
    torch.save(live, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == live
    optimizer.param_groups[1]["betas"] = config.betas
    plain = hybrid(betas=(0.8, 0.9), ns_coefficients=(1.5, -0.5, 0), lr=0.5, lr_scale="none")
    assert_same(snapshot(train(optimizer, [0, 1])), snapshot(train(plain, [0, 1])))


def test_a_step_that_was_saved_as_a_number_loads():
    original, other = train(hybrid(), [0, 1]), train(hybrid(), [0, 1])
    saved = original.state_dict()
    saved["state"].update({key: saved["state"][key] | {"step": 2} for key in (3, 4)})
    other.load_state_dict(saved)
    assert_same(snapshot(train(other, [2])), snapshot(train(original, [2])))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("extra", [{}, {"amsgrad": True, "maximize": True}], ids=str)
def test_complex_parameters_train_as_under_pytorchs_adamw(backend, dtype, extra):
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.3, **extra}
    start = [torch.randn(5, 3, dtype=dtype), torch.randn(2, 3, 4, dtype=dtype).mT]
    ours, theirs = ([nn.Parameter(each.clone()) for each in start] for _ in range(2))
    optimizer = MuonAdamW([adamw(*ours)], ns_backend=backend, track_updates=True, **settings)
    reference = torch.optim.AdamW(theirs, **settings)
    for _ in range(3):
        before = torch.cat([p.detach().flatten() for p in ours])
        for p, other in zip(ours, theirs, strict=True):
            p.grad = torch.randn(p.shape, dtype=dtype).conj()
            other.grad = p.grad.resolve_conj()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
        reference.step()
    torch.testing.assert_close(snapshot(optimizer), snapshot(reference), check_device=False)
    change = torch.cat([p.detach().flatten() for p in ours]) - before
    ratio = float(change.norm() / before.norm())
    assert optimizer.report().groups[0].update_ratio == pytest.approx(ratio, rel=1e-4)
    ours[1].grad[0, 0, 0] = complex(0, torch.nan)
    with pytest.warns(RuntimeWarning, match="parameter 1"):
        optimizer.step()


@pytest.mark.filterwarnings("error")
def test_from_model_sends_complex_weights_to_adamw():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, dtype=torch.cfloat), nn.Linear(8, 2))
    model[1].modes = nn.Parameter(torch.ones(8, 8, 4, dtype=torch.cfloat))
    optimizer = train(MuonAdamW.from_model(model), [0])
    assert all("exp_avg" in optimizer.state[p] for p in model[1].parameters())
    assert "momentum_buffer" in optimizer.state[model[0].weight]


def test_from_model_takes_several_models_loose_parameters_and_adamws_own_decay():
    models = {"student": network(), "train": network(), "log.scale": nn.Parameter(torch.ones(()))}
    optimizer = MuonAdamW.from_model(models, 0.02, weight_decay=0.3, adamw_weight_decay=0.01)
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    settings = {name: (g["algorithm"], g["lr"], g["weight_decay"]) for name, g in groups.items()}
    for key in ("student", "train"):
        assert settings[f"{key}.0.weight"] == ("muon", 0.02, 0.3)
        assert settings[f"{key}.2.weight"] == ("adamw", 0.02, 0.01)
        assert settings[f"{key}.2.bias"] == settings["log.scale"] == ("adamw", 0.02, 0)
    assert audit(models, optimizer) == []
    assert "1.0.weight" in optimizer.reroute(iter(models.values()))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (network().parameters(), "the model itself rather than its parameters"),
        ([network(), {"params": []}], "entry 1 of the models is a dict"),
        (torch.ones(3), "not a Tensor"),
    ],
)
def test_from_model_says_what_it_needs(given, message):
    with pytest.raises(TypeError, match=message):
        MuonAdamW.from_model(given)


def test_a_group_that_zero_has_flattened_names_the_way_out():
    model = network()
    optimizer = MuonAdamW.from_model(model)
    for group in optimizer.param_groups:  # What DeepSpeed's stages 1 and 2 do.
        flat = torch.cat([p.detach().flatten() for p in group["params"]])
        group["params"] = [flat[: len(flat) // 2].clone().requires_grad_()]
    model(torch.ones(4)).sum().backward()
    with pytest.raises(ValueError, match=r"ZeRO.*fully_shard"):
        train(optimizer, [0])


@pytest.mark.parametrize(
    ("option", "on", "off", "at", "entry"),
    [
        ("normuon_beta2", 0.9, None, 0, "row_second_moment"),
        ("amsgrad", True, False, 3, "max_exp_avg_sq"),
    ],
)
def test_an_option_that_was_off_for_a_step_starts_afresh(backend, option, on, off, at, entry):
    optimizer, twin = (train(hybrid(ns_backend=backend, **{option: on}), [0]) for _ in range(2))
    for state in twin.state.values():
        state.pop(entry, None)
    for value, seed in (off, 1), (on, 2):
        for each in (optimizer, twin):
            for group in each.param_groups:
                group[option] = value
            train(each, [seed])
        assert (entry in optimizer.state[params_of(optimizer)[at]]) == bool(value)
    assert_same(snapshot(optimizer), snapshot(twin))


@pytest.mark.parametrize("shared", ["weight", "state"])
@pytest.mark.parametrize("sides", [(adamw, adamw), (muon, adamw), (muon, muon)])
def test_parameters_that_came_to_share_memory_are_refused_on_every_side(backend, sides, shared):
    first, second = parameter(8, 8), parameter(8, 8)
    groups = sides[0](("first", first)), sides[1](("second", second))
    optimizer = train(MuonAdamW(groups, ns_backend=backend), [0])
    if shared == "weight":
        second.data = first.data
    else:
        optimizer.state[second][[*optimizer.state[second]][-1]] = first.data
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"'first' shares memory with .*'second'"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
