"""Under a trainer, DDP replicas share Muon's work only where that is safe."""

import os
import tempfile
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from muon_adamw import AutoMuonAdamW, MuonAdamW, RankMismatchError
from muon_adamw.distributed import rendezvous

from .common import EXACT, assert_to_rounding, counted_collectives, noise, on_ranks
from .faults import is_last_rank, nothing_changes, started
from .models import BATCH, network

BUILDERS = [
    lambda model, **options: AutoMuonAdamW(model.parameters(), **EXACT, **options),
    lambda model, **options: MuonAdamW.from_model(model, **EXACT, **options),
]


@contextmanager
def as_launched():
    """The variables that torchrun sets. The process group exists already."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, variables, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"):
        yield


def loss_of(model, inputs):
    return (model(inputs) - inputs[:, :2]).square().mean()


def assert_as_if_unshared(run, shares, builders=BUILDERS):
    """`run(build)` trains, and returns its model and its optimizer."""
    for build in builders:
        model, optimizer = run(build)
        twin, _ = run(lambda model, build=build: build(model, process_group=None))
        assert (optimizer.process_group is not None) == shares
        for p, expected, start in zip(
            model.parameters(), twin.parameters(), network().parameters(), strict=True
        ):
            assert_to_rounding(p, expected)
            assert not torch.equal(p, start)


@as_launched()
def accelerated(build, loop, before_wrapping=lambda model: None):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, device_placement=False, gradient_accumulation_steps=2)
    before_wrapping(model := network())
    optimizer = build(model)
    loop(accelerator, *accelerator.prepare(model, optimizer))
    return model, optimizer


def accumulating(accelerator, model, optimizer, steps=range(6), before_step=lambda step: True):
    for step in steps:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, noise((BATCH, 6), 10 * step + dist.get_rank())))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            if before_step(step):
                optimizer.step()
            optimizer.zero_grad()


@on_ranks(2)
def replicas_under_accelerate_share_the_work():
    def counted(*arguments):
        accumulating(*arguments, range(4))
        with counted_collectives() as counts:
            accumulating(*arguments, range(4, 6))
        broadcasts.append(counts["broadcast"])

    def with_a_known_hook(accelerator, model, optimizer):
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        accumulating(accelerator, model, optimizer)

    broadcasts = []
    assert_as_if_unshared(lambda build: accelerated(build, counted), shares=True)
    assert list(map(bool, broadcasts)) == 2 * [True, False]
    assert_as_if_unshared(lambda build: accelerated(build, with_a_known_hook), True, BUILDERS[:1])


def _local_sgd(accelerator, model, optimizer):
    from accelerate.local_sgd import LocalSGD

    accumulating(accelerator, model, optimizer, range(2))
    with LocalSGD(accelerator, model, local_sgd_steps=2):
        accumulating(accelerator, model, optimizer, range(2, 4))
    accumulating(accelerator, model, optimizer, range(4, 6))


def _post_local_sgd_hook(accelerator, model, optimizer):
    state = post_localSGD_hook.PostLocalSGDState(None, None, 1, False)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    accumulating(accelerator, model, optimizer)


def _uneven_inputs(accelerator, model, optimizer):
    accumulating(accelerator, model, optimizer, range(2))
    with model.join():
        accumulating(accelerator, model, optimizer, range(2, 4 + 2 * dist.get_rank()))


def _passes_that_bypass_ddp(accelerator, model, optimizer):
    accumulating(accelerator, model, optimizer, range(2))
    accumulating(accelerator, model.module, optimizer, range(2, 4))


def _rates_that_differ(accelerator, model, optimizer):
    for group in optimizer.param_groups:
        group["lr"] *= 1 + dist.get_rank()
    accumulating(accelerator, model, optimizer)


def _a_step_that_one_rank_leaves_out(*arguments):
    accumulating(*arguments, range(2))
    with mock.patch.object(rendezvous, "PATIENCE", timedelta(seconds=0.1)):
        accumulating(*arguments, range(2, 8), lambda step: step != 3 or is_last_rank())


@on_ranks(2)
def replicas_that_may_differ_train_as_if_unshared():
    def ignoring(model):
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.weight"])

    def zero(model, **options):
        return ZeroRedundancyOptimizer(model.parameters(), AutoMuonAdamW, **EXACT, **options)

    loops = [_local_sgd, _post_local_sgd_hook, _uneven_inputs, _passes_that_bypass_ddp]
    for loop in [*loops, _rates_that_differ, _a_step_that_one_rank_leaves_out]:
        assert_as_if_unshared(
            lambda build, loop=loop: accelerated(build, loop), False, BUILDERS[:1]
        )
    assert_as_if_unshared(
        lambda build: accelerated(build, accumulating, ignoring), False, BUILDERS[1:]
    )

    def run_zero(build):
        model, optimizer = accelerated(build, accumulating)
        return model, optimizer.optim

    assert_as_if_unshared(run_zero, False, [zero])


@on_ranks(2)
@as_launched()
def replicas_under_trainer_share_the_work():
    from transformers import Trainer, TrainingArguments

    class Regression(Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_of(model, inputs["inputs"])

    def run(build):
        model, rows = network(), [{"inputs": row} for row in noise((32, 6), 0)]
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder,
                use_cpu=True,
                max_steps=3,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                remove_unused_columns=False,
                save_strategy="no",
                disable_tqdm=True,
            )
            optimizers = build(model), None
            Regression(model, arguments, train_dataset=rows, optimizers=optimizers).train()
        return model, optimizers[0]

    assert_as_if_unshared(run, shares=True)


@on_ranks(2)
@as_launched()
def replicas_under_lightning_share_the_work():
    import lightning

    def run(build):
        class Regression(lightning.LightningModule):
            def training_step(self, inputs):
                return loss_of(self.network, inputs)

            def configure_optimizers(self):
                return build(self.network)

        module = Regression()
        module.network = network()
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            precision="64-true",
            max_steps=3,
            accumulate_grad_batches=2,
            barebones=True,
        )
        trainer.fit(module, torch.utils.data.DataLoader(noise((32, 6), 0), batch_size=2))
        return module.network, trainer.optimizers[0]

    assert_as_if_unshared(run, shares=True)


@on_ranks(2, 3)
def a_closure_that_raises_on_one_rank_stops_all_and_training_can_go_on():
    def failing():
        if is_last_rank():
            raise OSError("a bad file")

    for params, optimizer in started():
        for _ in range(2):
            expected = OSError if is_last_rank() else RankMismatchError
            with nothing_changes(params, optimizer), pytest.raises(expected, match="a bad file"):
                optimizer.step(failing)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        assert optimizer.step(lambda: 7) == 7
        assert optimizer.report().groups[0].steps == 2
