"""Runs the examples, and watches what each optimizer step does to the weights."""

from collections import defaultdict

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from transformers import PreTrainedTokenizerFast

from muon_adamw import MuonAdamW


@pytest.fixture
def steps():
    """For each side, the rate and the distance moved at every step."""
    seen, before = defaultdict(list), {}

    def sides(optimizer):
        groups = defaultdict(list)
        for group in optimizer.param_groups if isinstance(optimizer, MuonAdamW) else ():
            groups[group["algorithm"]].append(group)
        for side, members in groups.items():
            weights = [p.detach().flatten() for group in members for p in group["params"]]
            (rate,) = {group["lr"] for group in members}
            yield side, rate, torch.cat(weights)

    def remember(optimizer, *_):
        before.update({side: weights for side, _, weights in sides(optimizer)})

    def measure(optimizer, *_):
        for side, rate, weights in sides(optimizer):
            seen[side].append((rate, torch.dist(weights, before[side]).item()))

    with register_optimizer_step_pre_hook(remember), register_optimizer_step_post_hook(measure):
        yield seen


@pytest.mark.parametrize(
    ("name", "options", "sides"),
    [
        ("plain_loop", {}, {"muon", "adamw"}),
        ("with_trainer", {}, {"muon", "adamw"}),
        ("with_trainer", {"use_factory": True}, {"muon", "adamw"}),
        ("with_accelerate", {}, {"muon", "adamw"}),
        ("with_lightning", {}, {"muon", "adamw"}),
        ("with_lora", {}, {"muon", "adamw"}),
        ("with_lora", {"modules_to_save": ()}, {"muon"}),
        ("with_timm", {}, {"muon", "adamw"}),
    ],
)
def test_loss_falls_and_the_schedule_moves_both_sides(example, steps, name, options, sides):
    losses = example(name).train(**options)
    assert losses[-1] < 0.9 * losses[0]
    assert steps.keys() == sides
    for history in steps.values():
        assert len(history) == len(losses)
        assert all(distance == 0 for rate, distance in history if rate == 0)
        # Both updates are normalised, so the distance follows the rate across its whole range.
        rates, distances = torch.tensor([step for step in history if step[0] > 0]).T
        per_rate = distances / rates
        assert rates.max() > 100 * rates.min()
        assert per_rate.max() < 10 * per_rate.min()


@pytest.mark.parametrize("use_factory", [False, True])
def test_trainer_resumes_bit_for_bit(example, tmp_path, use_factory):
    build = example("with_trainer").build_trainer
    whole = build(tmp_path / "whole", use_factory)
    whole.train()
    resumed = build(tmp_path / "resumed", use_factory)
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-10"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_fine_tuning_a_saved_bfloat16_model(example, tmp_path):
    fine_tune = example("fine_tune")
    words = dict.fromkeys(["?", *fine_tune.TEXT.split()])
    tokenizer = Tokenizer(models.WordLevel({w: at for at, w in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    example("toy_task").language_model().bfloat16().save_pretrained(tmp_path)
    losses = fine_tune.train(str(tmp_path), steps=30)
    assert losses[-1] < 0.95 * losses[0]
