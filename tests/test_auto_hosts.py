"""Runs each `auto_` example as it is, and with its one line changed back to AdamW."""

import copy
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from runs import assert_same, params_of
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from muon_adamw import AutoMuonAdamW, register_with_timm

pytestmark = pytest.mark.filterwarnings("error:AutoMuonAdamW")

EXAMPLES = Path(__file__).parents[1] / "examples"
CHANGED_LINE = re.compile(r"\(?muon_adamw\.\w+(?:, \{\}\)|\(\))?(.*)  # was (.*)")
PROJECTIONS = r".*_proj\.weight"
HIDDEN = {
    "trainer": PROJECTIONS,
    "sft": r".*\.lora_[AB]\..*",
    "lightning_cli": PROJECTIONS,
    "hydra": PROJECTIONS,
    "timm": r"blocks\..*\.(qkv|proj|fc\d)\.weight",
    "stable_baselines3": r"mlp_extractor\..*\.weight",
    "skorch": r"[02]\.weight",
    "zero": PROJECTIONS,
}


def run(module, folder, resume=False):
    """Returns the model, and what every step was set to and left behind."""
    steps = []

    def record(optimizer, *_):
        if type(optimizer) in (AutoMuonAdamW, torch.optim.AdamW):  # Not a host's wrapper.
            groups, params = optimizer.param_groups, params_of(optimizer)
            step = SimpleNamespace(
                optimizer=optimizer,
                settings=[(g["lr"], *g["betas"], g["eps"], g["weight_decay"]) for g in groups],
                weights=[p.detach().clone() for p in params],
                state=copy.deepcopy([optimizer.state.get(p, {}) for p in params]),
            )
            steps.append(step)

    folder.mkdir(exist_ok=True)
    with register_optimizer_step_post_hook(record):
        return module.train(folder, resume), steps


def write_adamw_version(host, folder):
    changes = 0
    for file in EXAMPLES.glob(f"auto_{host}.*"):
        text, count = CHANGED_LINE.subn(r"\2\1", file.read_text("utf-8"))
        (folder / f"adamw_{host}{file.suffix}").write_text(text, "utf-8")
        changes += count
    assert changes == 1


@pytest.mark.parametrize("host", HIDDEN)
def test_one_line_changes_and_the_hosts_settings_schedule_and_resume_hold(
    host, example, tmp_path, monkeypatch, request
):
    if host == "zero":
        request.getfixturevalue("lone_rank")
    if host == "skorch":  # It imports this package if it can, and that fails on PyTorch 2.16.
        monkeypatch.setitem(sys.modules, "torch_geometric", None)
    monkeypatch.setattr("sys.argv", ["example"])
    write_adamw_version(host, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    _, theirs = run(example(f"adamw_{host}"), tmp_path / "adamw")
    model, ours = run(example(f"auto_{host}"), tmp_path / "auto")
    assert type(theirs[0].optimizer) is torch.optim.AdamW
    assert [step.settings for step in ours] == [step.settings for step in theirs]
    rates = [step.settings[0][0] for step in ours]
    assert max(rates) > 4 * min(rates)

    names = {p: name for name, p in model.named_parameters()}
    names = [names[p] for p in params_of(ours[0].optimizer)]
    on_muon = ["momentum_buffer" in state for state in ours[-1].state]
    assert on_muon == [bool(re.fullmatch(HIDDEN[host], name)) for name in names]
    assert any(on_muon)
    # Until the weights first move, both runs see the same gradients.
    first = next(at for at, rate in enumerate(rates) if rate)
    for at, is_muon in enumerate(on_muon):
        if is_muon:
            assert not torch.equal(ours[-1].weights[at], ours[first].weights[at])
        else:
            torch.testing.assert_close(ours[first].weights[at], theirs[first].weights[at])

    _, resumed = run(example(f"auto_{host}"), tmp_path / "auto", resume=True)
    assert [step.settings for step in resumed] == [s.settings for s in ours[len(ours) // 2 :]]
    if host == "stable_baselines3":  # It saves no environment, so the next rollout differs.
        saved = example("stable_baselines3").PPO.load(tmp_path / "auto" / "halfway.zip").policy
        loaded = [saved.optimizer.state[p] for p in saved.parameters()]
        assert_same(loaded, ours[len(ours) // 2 - 1].state)
    else:
        assert_same((resumed[-1].weights, resumed[-1].state), (ours[-1].weights, ours[-1].state))


class WithItsOwnRate(AutoMuonAdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.25)


@pytest.mark.parametrize(
    ("choice", "rate"),
    [
        ((AutoMuonAdamW, {}), 0.5),
        ((AutoMuonAdamW, {"lr": 1e-3}), 1e-3),
        ((WithItsOwnRate, {}), 0.25),
    ],
)
def test_trainers_arguments_fill_only_what_the_user_left_open(example, tmp_path, choice, rate):
    class BuildsAnother(TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.optimizer = AutoMuonAdamW(model.parameters(), model=model)

    toy, callback = example("toy_task"), BuildsAnother()
    arguments = TrainingArguments(
        tmp_path, learning_rate=0.5, adam_beta1=0.7, max_steps=1, save_strategy="no", use_cpu=True
    )
    trainer = Trainer(
        toy.language_model(),
        arguments,
        train_dataset=toy.dataset(),
        callbacks=[callback],
        optimizer_cls_and_kwargs=choice,
    )
    trainer.train()
    groups = trainer.optimizer.param_groups
    assert [(group["initial_lr"], group["betas"][0]) for group in groups] == [(rate, 0.7)] * 2
    assert callback.optimizer.param_groups[0]["lr"] == 1e-3


def test_a_trainer_without_the_argument_takes_the_attribute(example, tmp_path):
    arguments = Seq2SeqTrainingArguments(tmp_path, learning_rate=0.5, use_cpu=True)
    trainer = Seq2SeqTrainer(example("toy_task").language_model(), arguments)
    trainer.optimizer_cls_and_kwargs = (AutoMuonAdamW, {})
    optimizer = trainer.create_optimizer()
    assert isinstance(optimizer, AutoMuonAdamW)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.5]


def test_timm_knows_the_class_by_name_and_registering_twice_is_quiet(caplog):
    assert register_with_timm() == register_with_timm() == "automuonadamw"
    assert timm.optim.get_optimizer_class("automuonadamw") is AutoMuonAdamW
    assert not caplog.messages
