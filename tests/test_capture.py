"""`capturable=True`: one step's operations are recorded, and replayed on new gradients."""

import copy
import warnings

import pytest
import torch
from runs import adamw, assert_same, hybrid, muon, parameter, params_of, snapshot, train

from muon_adamw import AutoMuonAdamW, MuonAdamW, NonFiniteGradientError

CUDA = torch.device("cuda:0")
BFLOAT16 = torch.bfloat16


def build(dtype=torch.float32, capturable=True, **options):
    """Its matrices are large enough for compact state."""
    torch.manual_seed(1)
    with CUDA:
        shapes = [(48, 96), (48, 96), (70, 64), (12,)]
        first, second, table, bias = (parameter(*shape, dtype=dtype) for shape in shapes)
    groups = [muon(first, second, name="hidden"), adamw(table, bias, name="rest")]
    return train(MuonAdamW(groups, **{"lr": 2**-6, "capturable": capturable} | options), [0])


def captured(gpu, optimizer):
    with gpu.capturing() as graph:
        optimizer.step()
    return graph


def refill(optimizer, seed, spoiled=None):
    """New gradients in the memory of the old ones."""
    generator = torch.Generator().manual_seed(seed)
    for p in params_of(optimizer):
        p.grad.copy_(torch.randn(p.shape, generator=generator))
    if spoiled is not None:
        params_of(optimizer)[spoiled].grad.view(-1)[3:4].fill_(torch.nan)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"lr_scale": "graft_adamw", "normuon_beta2": 0.9, "amsgrad": True}),
        (torch.float32, {"momentum": 0.0, "cautious_decay": True, "ns_method": "halley"}),
        (torch.float64, {"nesterov": False, "track_updates": True}),
        (BFLOAT16, {"master_weights": True}),
        (BFLOAT16, {"master_weights": "remainder", "state_dtype": BFLOAT16}),
        (BFLOAT16, {"master_weights": "stochastic", "state_dtype": torch.int8}),
    ],
    ids=str,
)
def test_replays_take_the_steps_of_an_optimizer_that_waits(gpu, dtype, options):
    ours, waiting = build(dtype, **options), build(dtype, capturable=False, **options)
    halving = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, waiting)]
    graph = captured(gpu, ours)
    for seed, spoiled in enumerate([None, 1, 3, None], start=1):
        refill(ours, seed, spoiled)
        refill(waiting, seed, spoiled)
        graph.replay()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            waiting.step()
            for scheduler in halving:
                scheduler.step()
    if dtype == torch.float64:  # The fused kernel and the written formula round differently.
        torch.testing.assert_close(snapshot(ours), snapshot(waiting), rtol=0, atol=1e-12)
    else:
        assert_same(snapshot(ours), snapshot(waiting))
    with pytest.warns(RuntimeWarning, match=r"skipped 2 steps.*'hidden'.*'rest'"):
        assert ours.report().to_dict() == pytest.approx(waiting.report().to_dict())


def test_a_step_outside_a_graph_does_not_wait_either(gpu):
    with CUDA:
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    optimizer = AutoMuonAdamW(model.parameters(), model=model, capturable=True)
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    with gpu.counting() as counts:
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.5
        optimizer.step()
    assert counts.waits == []
    assert [(group.steps, group.lr) for group in optimizer.report().groups] == [(2, 0.5)] * 2


def test_replays_follow_writes_to_one_rate_that_the_groups_share(gpu):
    rate = torch.tensor(0.25, device=CUDA)
    ours, waiting = build(lr=rate), build(capturable=False, lr=0.25)
    graph = captured(gpu, ours)
    for value in (0.125, 0.5):
        rate.fill_(value)  # Nothing reads the groups before the replay.
        graph.replay()
        for group in waiting.param_groups:
            group["lr"] = value
        waiting.step()
    for optimizer in (ours, waiting):
        torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 0.5, lambda _: 0.25])
    graph.replay()
    waiting.step()
    assert_same(snapshot(ours), snapshot(waiting))


def test_a_checkpoint_has_the_counts_of_replays_and_resumes(gpu):
    ours, resumed = build(on_nonfinite="raise"), build()
    graph = captured(gpu, ours)
    for seed, spoiled in enumerate([None, None, 0]):
        refill(ours, seed, spoiled)
        graph.replay()
    saved = copy.deepcopy(ours.state_dict())
    names = "steps_taken", "nonfinite_steps", "skipped_steps", "skips_in_a_row"
    counts = [[group[name] for name in names] for group in saved["param_groups"]]
    assert counts == [[3, 1, 1, 1], [3, 0, 1, 1]]
    with pytest.raises(NonFiniteGradientError, match="skipped 1 step "):
        ours.report()
    assert ours.skipped_steps == 1

    resumed.load_state_dict(saved)
    for p, source in zip(params_of(resumed), params_of(ours), strict=True):
        p.data.copy_(source)
    assert_same(snapshot(train(resumed, [5])), snapshot(train(ours, [5])))
    assert resumed.report().groups[0].steps == 4


def test_skips_in_a_row_add_up_across_readings(gpu):
    optimizer = build()
    optimizer.report()
    for group in optimizer.param_groups:
        group["skips_in_a_row"] = 48
    refill(optimizer, 0, spoiled=2)
    optimizer.step()
    with pytest.warns(RuntimeWarning):
        assert optimizer.skipped_steps == 1
    optimizer.step()
    with pytest.raises(NonFiniteGradientError, match="50 steps in a row"):
        optimizer.report()


def without_state():
    optimizer = build()
    optimizer.state.clear()
    return optimizer


def cycled():
    optimizer = build()
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    return optimizer


def on_two_devices():
    weights = [torch.nn.Parameter(torch.ones(4, 6, device=name)) for name in ("cuda:0", "cuda:1")]
    return train(MuonAdamW([muon(*weights)], capturable=True), [0])


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: build(capturable=False), "capturable=True"),
        (lambda: build(lr=torch.tensor(0.1)), "is on cpu; put it on cuda:0"),
        (without_state, "ordinary steps first"),
        (cycled, "cycle_momentum=False"),
        (on_two_devices, "not all on one GPU"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused(gpu, make, advice):
    optimizer = make()
    with pytest.raises(RuntimeError, match=f"cannot capture this step.*{advice}"):
        captured(gpu, optimizer)


def test_the_compiler_takes_the_step_without_a_graph_break():
    def clip_and_step(optimizer, params):
        with torch.no_grad():
            params[0].mul_(0.5)
            for p in params:
                p.grad.clamp_(-1, 1)
        optimizer.step()
        return params[0].detach() + 1

    ours, eager = (hybrid(capturable=True, lr=torch.tensor(0.02)) for _ in range(2))
    compiled = torch.compile(clip_and_step, fullgraph=True, backend="aot_eager")
    for optimizer in (ours, eager):
        train(optimizer, [0])
    for seed in (1, 2):
        refill(ours, seed)
        refill(eager, seed)
        assert_same(compiled(ours, params_of(ours)), clip_and_step(eager, params_of(eager)))
    assert_same(snapshot(ours), snapshot(eager))


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_the_compiled_step_alone_follows_a_schedule():
    torch.compiler.reset()  # All optimizers share one wrapper, and so its count of compilations.
    ours, eager = (hybrid(capturable=True) for _ in range(2))
    step = torch.compile(ours.step, fullgraph=True, backend="aot_eager")
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, eager)]
    with torch._dynamo.config.patch(recompile_limit=2):
        for seed in range(4):
            train(eager, [seed])
            for p, source in zip(params_of(ours), params_of(eager), strict=True):
                p.grad = source.grad.clone()
            step()
            for scheduler in schedulers:
                scheduler.step()
    assert_same(snapshot(ours), snapshot(eager))
