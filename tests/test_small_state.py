"""`state_dtype` and `master_weights`, through a whole optimizer."""

import copy
import io
import pickle
from functools import partial
from itertools import permutations

import pytest
import torch
from runs import adamw, assert_same, give_gradients, muon, parameter, params_of, snapshot, train
from stored import STORAGES, distance, moments, stored, weights

from muon_adamw import AutoMuonAdamW, MuonAdamW, QKLayout, route
from muon_adamw.qk_clip.rescale import rescale
from muon_adamw.tools.training.model import ByteGPT

SMALL = ["float32-stochastic", "bfloat16-copy", "int8-stochastic", "auto"]


def reloaded(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def take_weights(target, source):
    for ours, theirs in zip(params_of(target), params_of(source), strict=True):
        ours.data.copy_(theirs)
    return target


def layout(optimizer):
    return [{n: t.dtype for n, t in optimizer.state[p].items()} for p in params_of(optimizer)]


@pytest.mark.parametrize("storage", SMALL)
def test_steps_follow_float32_state(backend, storage):
    options = {"ns_backend": backend, "amsgrad": True, "lr": 0.1}
    small, wide = stored(**STORAGES[storage] | options), stored(master_weights=True, **options)
    start = weights(wide)
    train(small, range(3)), train(wide, range(3))
    for found, expected in zip(moments(small), moments(wide), strict=True):
        assert distance(found, expected) < (
            0.015 if "int8" in storage or storage == "auto" else 0.005
        )
    for found, expected, before in zip(weights(small), weights(wide), start, strict=True):
        assert distance(found - before, expected - before) < 0.15


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64], ids=str)
def test_the_default_dtype_changes_nothing(backend, default):
    first, second = (train(stored(**STORAGES["auto"], ns_backend=backend), [0]) for _ in range(2))
    first.step()
    torch.set_default_dtype(default)
    try:
        second.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(snapshot(second), snapshot(first))


@pytest.mark.parametrize("size", [1.0, 2.0**40])
@pytest.mark.parametrize("nesterov", [False, True])
def test_a_step_orthogonalises_its_momentum_before_rounding_it(backend, nesterov, size):
    """Newton-Schulz would make new directions of the errors of 8 bits."""

    def first_step(state_dtype):
        torch.manual_seed(0)
        p = torch.nn.Parameter(torch.zeros(64, 100))
        p.grad = torch.randn(64, 2) @ torch.randn(2, 100) * size
        options = {"nesterov": nesterov, "ns_backend": backend, "lr_scale": "graft_adamw"}
        MuonAdamW([muon(p)], state_dtype=state_dtype, **options).step()
        return p.detach()

    assert distance(first_step(torch.int8), first_step(None)) < 1e-5


def test_a_remainder_gives_the_bits_of_a_float32_model(backend):
    half = stored(master_weights="remainder", ns_backend=backend, lr=2e-5)
    full = take_weights(stored(torch.float32, ns_backend=backend, lr=2e-5), half)
    for seed in range(3):
        give_gradients(half, seed)
        for narrow, wide in zip(params_of(half), params_of(full), strict=True):
            wide.grad = narrow.grad.float()
        half.step(), full.step()
    assert_same(weights(half)[:2], weights(full)[:2])
    # The native AdamW and PyTorch's may round the last bit differently.
    torch.testing.assert_close(weights(half), weights(full), rtol=4e-7, atol=1e-11)


@pytest.mark.parametrize("ns_backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("storage", "dtype", "size"),
    [
        ("auto", torch.bfloat16, 1e-6),
        ("auto", torch.float16, 1e4),
        ("int8-stochastic", torch.bfloat16, 1e4),
        ("int8-remainder", torch.bfloat16, 1e-6),
    ],
    ids=str,
)
def test_no_small_update_is_lost(ns_backend, storage, dtype, size):
    """Each is 1% of a bfloat16 unit, and the second moment moves by 0.1% in a step."""

    def progress(**options):
        torch.manual_seed(0)
        params = [torch.nn.Parameter((torch.randn(16, 512) / 8).to(dtype)) for _ in range(2)]
        groups = [muon(params[0]), adamw(params[1])]
        optimizer = MuonAdamW(groups, 2e-5, betas=(0.9, 0.999), ns_backend=ns_backend, **options)
        start, direction = weights(optimizer), torch.randn(16, 512)
        for step in range(100):
            for p in params:
                p.grad = (direction * size / (1 if step < 30 else 2)).to(dtype)
            optimizer.step()
        return [after - before for after, before in zip(weights(optimizer), start, strict=True)]

    pairs = zip(progress(**STORAGES[storage]), progress(master_weights=True), strict=True)
    for found, expected in pairs:
        assert (found * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("storage", SMALL)
def test_resumes_and_copies_are_bit_identical(backend, storage):
    first = train(stored(**STORAGES[storage], ns_backend=backend), [0])
    resumed = take_weights(stored(**STORAGES[storage], ns_backend=backend), first)
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    copied = copy.deepcopy(first)
    train(first, [1])
    for other in (resumed, copied):
        assert_same(snapshot(train(other, [1])), snapshot(first))


def test_files_and_pickles_are_bit_identical_and_the_generator_is_untouched():
    first = train(stored(**STORAGES["int8-stochastic"]), [0])
    resumed = take_weights(stored(**STORAGES["int8-stochastic"]), first)
    resumed.load_state_dict(reloaded(first.state_dict()))
    unpickled, generator = pickle.loads(pickle.dumps(first)), torch.get_rng_state()
    train(first, [1])
    for other in (resumed, unpickled):
        assert_same(snapshot(train(other, [1])), snapshot(first))
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("way", ["load", "adopt", "options"])
def test_state_moves_between_any_two_storages(way):
    runs = {name: train(stored(**each), [0, 1]) for name, each in STORAGES.items()}
    # "int8-remainder" is what "auto" stands for here.
    for old, new in permutations(sorted(STORAGES.keys() - {"int8-remainder"}), 2):
        source, target = runs[old], stored(**STORAGES[new])
        if way == "load":
            target.load_state_dict(reloaded(source.state_dict()))
            take_weights(target, source)  # The model may be loaded last.
        elif way == "adopt":
            target = copy.deepcopy(source)
            groups = [{key: g[key] for key in ("params", "algorithm")} for g in target.param_groups]
            target, donor = MuonAdamW(groups, **STORAGES[new]), target
            target.adopt_state(donor)
        else:
            target = copy.deepcopy(source)
            for group in target.param_groups:
                group.update(STORAGES[new])
        twin = copy.deepcopy(source)
        for optimizer in (target, twin):
            for group in optimizer.param_groups:
                group["lr"] = 0.0
            train(optimizer, [2])
        if (way, new) == ("load", "auto"):  # It rounds nothing that was saved.
            assert_same(moments(target), moments(twin))
        else:
            assert layout(target) == layout(runs[new]), (old, new)
        for found, expected in zip(moments(target), moments(twin), strict=True):
            assert distance(found, expected) < 0.015, (old, new)
        assert_same(params_of(target), params_of(source))
        if "stochastic" not in new:  # A tie may move by one float32 unit.
            torch.testing.assert_close(weights(target), weights(source), rtol=1.2e-7, atol=0)


@pytest.mark.parametrize("storage", ["int8-remainder", "bfloat16-copy", "auto"])
def test_a_write_between_steps_is_respected(backend, storage):
    optimizer = train(stored(**STORAGES[storage], ns_backend=backend), [0])
    for p in params_of(optimizer):
        p.data[0], p.data[1], p.data[2] = 3.0, 0.0, -0.0
    for p in optimizer.param_groups[1]["params"]:  # As a bias that masks some classes.
        p.data[3:7], p.data[7:] = torch.inf, -torch.inf
    written = [p.detach().clone() for p in params_of(optimizer)]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    assert_same([p.detach() for p in params_of(train(optimizer, [1]))], written)


@pytest.mark.parametrize("storage", ["int8-stochastic", "auto", "bfloat16-copy"])
def test_the_limit_on_scratch_changes_no_bit(storage):
    options = STORAGES[storage] | {"ns_backend": "plain"}
    whole, pieces = stored(**options), stored(**options, ns_batch_max_bytes=180_000)
    assert_same(snapshot(train(pieces, range(2))), snapshot(train(whole, range(2))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_memory_layout_gives_the_same_step(backend, dtype):
    def run(memory_format):
        torch.manual_seed(0)
        params = [parameter(16, 30, 3, 3, dtype=dtype) for _ in range(2)]
        for p in params:
            p.data = p.data.contiguous(memory_format=memory_format)
        groups = [muon(params[0], muon_shape=(16, 270)), adamw(params[1])]
        optimizer = MuonAdamW(groups, ns_backend=backend, **STORAGES["int8-remainder"])
        return moments(train(optimizer, range(2))), weights(optimizer)

    found, expected = run(torch.channels_last), run(torch.contiguous_format)
    assert_same(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "options", "fix"),
    [
        (torch.float16, {"master_weights": "remainder"}, "master_weights=True or 'stochastic'"),
        (torch.bfloat16, {"state_dtype": torch.int8}, "pass master_weights"),
        (torch.complex64, {"state_dtype": torch.int8}, "state_dtype=None"),
        (torch.float32, {"state_dtype": torch.float16}, "bfloat16"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_at_construction(dtype, options, fix):
    with pytest.raises(ValueError, match=fix):
        MuonAdamW([adamw(parameter(4, dtype=dtype))], **options)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("momentum_buffer_codes", torch.Tensor.float),
        ("momentum_buffer_scales", None),
        ("momentum_buffer_scales", lambda scales: scales[:, :1]),
        ("master_remainder", torch.Tensor.bfloat16),
    ],
)
def test_a_damaged_checkpoint_is_refused(name, damage):
    saved = copy.deepcopy(train(stored(**STORAGES["int8-remainder"]), [0]).state_dict())
    value = saved["state"][0].pop(name)
    saved["state"][0].update({name: damage(value)} if damage else {})
    for storage in ("int8-remainder", "float32-copy"):
        with pytest.raises(ValueError, match=name):
            (target := stored(**STORAGES[storage])).load_state_dict(saved)
        assert not target.state


@pytest.mark.parametrize("is_auto", [False, True])
def test_reroute_keeps_the_storage_and_the_remainder(is_auto):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).bfloat16()
    build = partial(AutoMuonAdamW, model.parameters()) if is_auto else MuonAdamW.from_model
    optimizer = train(build(model=model, **STORAGES["int8-remainder"]), [0])
    unmoved = copy.deepcopy(optimizer.state[model[2].weight])
    remainder = optimizer.state[model[1].weight]["master_remainder"].clone()
    optimizer.reroute(model, overrides={"1.weight": "adamw"})
    assert_same(optimizer.state[model[1].weight]["master_remainder"], remainder)
    assert "momentum_buffer_codes" in unmoved
    assert_same(optimizer.state[model[2].weight], unmoved)
    assert "exp_avg_codes" in train(optimizer, [1]).state[model[1].weight]
    assert {group["master_weights"] for group in optimizer.param_groups} == {"remainder"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_default_needs_no_more_than_adamw_and_is_foretold(dtype):
    model = ByteGPT(2, 64).to(dtype)
    optimizer, theirs = AutoMuonAdamW(model.parameters()), torch.optim.AdamW(model.parameters())
    foretold = (
        optimizer.routing.to_dict()["state_bytes"],
        route(model).to_dict()["auto_state_bytes"],
    )
    ours = train(optimizer, [0]).report().state_bytes
    assert foretold == (ours, ours)
    assert ours <= sum(
        t.nbytes for each in train(theirs, [0]).state.values() for t in each.values()
    )
    dtypes = {t.dtype for each in optimizer.state.values() for t in each.values()}
    assert (dtypes == {torch.float32}) == (dtype == torch.float32)


@pytest.mark.parametrize("storage", ["int8-remainder", "int8-stochastic"])
def test_qk_clip_keeps_a_factor_that_rounding_would_lose(storage):
    query, key = (torch.nn.Linear(1024, 64, bias=False).bfloat16() for _ in range(2))
    optimizer = train(MuonAdamW([muon(query.weight, key.weight)], **STORAGES[storage]), [0])
    before = torch.stack(weights(optimizer))
    rescale(QKLayout.separate(query, key, head_dim=32), torch.tensor([0.999**2, 1.0]), optimizer)
    after = torch.stack(weights(optimizer))
    assert_same(after[:, 32:], before[:, 32:])
    assert after[:, :32].norm() / before[:, :32].norm() == pytest.approx(0.999, abs=5e-5)


def test_the_smallest_setting_meets_its_budget_and_the_report_says_so():
    params = [parameter(64, 256, dtype=torch.bfloat16) for _ in range(2)]
    optimizer = MuonAdamW([muon(params[0]), adamw(params[1])], **STORAGES["int8-stochastic"])
    groups = train(optimizer, [0]).report().groups
    for p, record, budget in zip(params, groups, (5.2, 6.3), strict=True):
        held = sum(t.untyped_storage().nbytes() for t in optimizer.state[p].values())
        assert (record.state_bytes, record.state_dtype) == (held, torch.int8)
        assert held / p.numel() + 4 <= budget
