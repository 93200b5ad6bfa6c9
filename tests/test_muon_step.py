"""The Muon side against the float64 reference, and what may not affect it."""

import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import (
    adamw,
    assert_same,
    give_gradients,
    hybrid,
    muon,
    parameter,
    params_of,
    snapshot,
    train,
    update_of,
)

from muon_adamw import MuonAdamW, _core

GEOMETRIES = {
    "wide": ((10, 24), {}),
    "tall": ((24, 10), {}),
    "convolution": ((16, 3, 3, 3), {"muon_shape": (16, 27)}),
    "experts": ((4, 16, 32), {"muon_shape": (4, 16, 32)}),
    "heads": ((36, 10), {"muon_shape": (3, 2, 6, 10)}),
    "latent": ((30, 8), {"muon_shape": (3, 10, 8), "muon_split_sizes": (7, 3)}),
    "stored in, out": ((8, 36), {"muon_shape": (3, 12, 8), "muon_transposed": True}),
    "transposed alone": ((8, 36), {"muon_transposed": True}),
    "interleaved": ((36, 9), {"muon_split_sizes": (4, 1, 1), "muon_interleaved": True}),
    "interleaved experts": (
        (2, 9, 12),
        {
            "muon_shape": (2, 12, 9),
            "muon_transposed": True,
            "muon_split_sizes": (1, 1),
            "muon_interleaved": True,
        },
    ),
    "view across the storage's rows": ((12, 10), {"muon_shape": (8, 15), "muon_transposed": True}),
}
VARIANTS = [
    {},
    {"nesterov": False, "momentum": 0.5},
    {"maximize": True, "weight_decay": 0.0, "ns_steps": 3, "ns_eps": 2.0},
    {"lr_scale": "original", "ns_coefficients": "polar_express"},
    {"lr_scale": "spectral", "ns_coefficients": "you"},
    {"lr_scale": "none", "ns_coefficients": (1.5, -0.5, 0.0)},
    {"normuon_beta2": 0.9},
    {"cautious_decay": True, "weight_decay": 2.0, "maximize": True},
]


def error_after_steps(weight, options, steps=3, gradient_like=torch.randn_like):
    start = weight.detach().cpu().double().clone()
    options = {"lr": 0.05} | options
    optimizer, expected = MuonAdamW([muon(weight, **options)]), reference.Muon(weight, **options)
    for _ in range(steps):
        weight.grad = gradient_like(weight)
        before = weight.grad.clone()
        optimizer.step()
        expected.step(before)
        assert torch.equal(weight.grad, before)
    momentum = optimizer.state[weight]["momentum_buffer"]
    torch.testing.assert_close(momentum.cpu(), expected.momentum.to(momentum.dtype))
    return (weight.detach().cpu() - expected.weight).norm() / (expected.weight - start).norm()


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: ",".join(variant))
@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("name", ["auto", "torch", "plain"])
def test_float64_follows_the_formulas(device, name, geometry, variant):
    shape, options = GEOMETRIES[geometry]
    options = options | variant | {"ns_backend": name, "ns_dtype": torch.float64}
    assert error_after_steps(parameter(*shape, dtype=torch.float64), options) < 1e-10


@pytest.mark.parametrize("variant", VARIANTS[:-1], ids=lambda variant: ",".join(variant))
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_default_precision_follows_the_formulas(route, geometry, variant):
    shape, options = GEOMETRIES[geometry]
    weight = torch.nn.Parameter(torch.randn(shape, device=route.device))
    assert error_after_steps(weight, options | variant | {"ns_backend": route.backend}) < 0.02


def test_cautious_decay_spares_the_entries_that_the_update_grows(backend):
    weight = parameter(20, 30)
    start, weight.grad = weight.detach().clone(), torch.randn(20, 30)
    update = update_of(weight.grad, ns_backend=backend)
    options = {"lr_scale": "none", "momentum": 0.0, "cautious_decay": True, "ns_backend": backend}
    MuonAdamW([muon(weight, **options)], lr=0.1, weight_decay=3.0).step()
    kept = torch.where(update * start >= 0, 0.7, 1.0)
    torch.testing.assert_close(weight.detach(), kept * start - 0.1 * update)


def relaid(tensor, order, gaps):
    """The same values with axes stored in `order`, and gaps between the elements if asked."""
    sizes = [tensor.size(axis) * gap for axis, gap in zip(order, gaps, strict=False)]
    store = tensor.new_zeros(sizes)[tuple(slice(gap - 1, None, gap) for gap in gaps[: len(order)])]
    return store.permute(*map(order.index, range(len(order)))).copy_(tensor)


@settings(max_examples=150)
@given(
    data=st.data(),
    geometry=st.sampled_from(sorted(GEOMETRIES)),
    variant=st.sampled_from([*VARIANTS, {"algorithm": "adamw", "amsgrad": True}]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_memory_layout_never_matters(backend, data, geometry, variant, dtype):
    shape, options = GEOMETRIES[geometry]
    orders = st.permutations(range(len(shape)))
    gaps = st.lists(st.sampled_from([1, 1, 1, 2, 3]), min_size=4, max_size=4)

    def scramble(tensor):
        return relaid(tensor, data.draw(orders), data.draw(gaps))

    plain = parameter(*shape)
    odd = torch.nn.Parameter(scramble(plain.detach()))
    options = options | variant | {"ns_dtype": dtype, "ns_backend": backend, "lr": 0.05}
    optimizers = [MuonAdamW([muon(weight) | options]) for weight in (plain, odd)]
    for _ in range(2):
        plain.grad = torch.randn(shape)
        odd.grad = scramble(plain.grad)
        for optimizer in optimizers:
            optimizer.step()
        state = optimizers[1].state[odd]
        state.update({key: scramble(value) for key, value in state.items() if value.shape == shape})
    exact = plain.is_cpu and backend == "auto" and "algorithm" not in variant
    torch.testing.assert_close(odd, plain, rtol=0, atol=0 if exact else 1e-6)


@pytest.mark.parametrize("side", [muon, adamw])
@pytest.mark.parametrize("kind", ["expanded", "negated"])
def test_unusual_gradients_give_the_update_of_their_values(backend, side, kind):
    first, second = (torch.nn.Parameter(torch.ones(12, 20)) for _ in range(2))
    values = torch.randn(12, 20)
    first.grad = values[:1].expand(12, 20) if kind == "expanded" else values._neg_view()
    second.grad = first.grad.resolve_neg().contiguous()
    MuonAdamW([side(first), side(second)], lr=0.1, ns_backend=backend).step()
    assert_same(first, second)


@pytest.mark.parametrize("geometry", ["heads", "latent", "interleaved", "experts"])
def test_each_matrix_gets_the_update_that_it_would_get_alone(backend, geometry):
    shape, options = GEOMETRIES[geometry]
    gradient = torch.randn(shape) * torch.logspace(-3, 3, shape[-2]).unsqueeze(1)
    shared = {"ns_backend": backend, "lr_scale": "match_rms_adamw", "ns_dtype": torch.float32}
    update = update_of(gradient, **{"muon_shape": None} | options, **shared)
    for indices in reference.matrix_indices(shape, options):
        alone = update_of(gradient.flatten()[indices], **shared)
        torch.testing.assert_close(update.flatten()[indices], alone, rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "limits",
    [
        {"ns_batched": False},
        {"ns_batch_size": 2},
        {"ns_batch_max_bytes": 1},
        {"ns_batch_max_bytes": 60_000},
    ],
    ids=str,
)
def test_batched_equals_individual(backend, limits):
    def run(groups_of, **options):
        torch.manual_seed(0)
        params = [parameter(*shape) for shape in 7 * [(12, 40)] + 3 * [(40, 12)]]
        optimizer = MuonAdamW(
            groups_of(params), lr=0.05, ns_backend=backend, ns_dtype=torch.float32, **options
        )
        for step in range(3):
            give_gradients(optimizer, step)
            params[step].grad = params[9].grad = None
            optimizer.step()
        assert params[9] not in optimizer.state
        return params

    individual = run(lambda params: [muon(p) for p in params])
    exact = backend == "auto" and individual[0].is_cpu
    for options in ({}, limits):
        batched = run(lambda params: [muon(*params)], **options)
        torch.testing.assert_close(batched, individual, rtol=0, atol=0 if exact else 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_native_bits_do_not_depend_on_threads(threads, dtype):
    def run(count):
        threads(count)
        torch.manual_seed(0)
        shapes = [(420, 530), (700, 90), (3, 9000), (9000, 7), *10 * [(33, 70)]]
        group = muon(*(parameter(*shape) for shape in shapes), normuon_beta2=0.9)
        return snapshot(train(MuonAdamW([group], ns_dtype=dtype, track_updates=True), range(2)))

    expected = run(1)
    for count in (2, 3, 32, 128):
        assert_same(run(count), expected)


def test_all_int16_instruction_sets_give_the_same_bits(monkeypatch):
    gradients = [torch.randn(shape) for shape in [(50, 300), (290, 40), (5, 5)]]
    results = []
    for name in set(_core.Cpu.instruction_sets()) - {"float32"}:
        monkeypatch.setenv("MUON_ADAMW_ISA", name)
        results.append([update_of(gradient) for gradient in gradients])
        assert_same(results[-1], results[0])
    for result, gradient in zip(results[0], gradients, strict=True):
        assert reference.error(result, reference.by_svd(gradient)) < 0.01


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("MUON_ADAMW_ISA", "avx1024")
    with pytest.raises(ValueError, match=r"avx1024.*choose from .*portable"):
        hybrid()


@pytest.mark.parametrize("size", [1e20, 1e30])
def test_a_huge_gradient_gives_the_update_of_a_normal_one(backend, size):
    gradient = torch.randn(20, 50)
    expected = update_of(gradient, ns_backend=backend)
    assert reference.error(update_of(gradient * size, ns_backend=backend), expected) < 5e-3


def test_no_gradient_is_inactive_and_a_zero_gradient_is_not(backend):
    optimizer = hybrid(ns_backend=backend, weight_decay=0.5)
    params = params_of(optimizer)
    start = [p.detach().clone() for p in params]
    optimizer.step()
    assert [group.steps for group in optimizer.report().groups] == [0, 0]
    for at in (0, 3):
        params[at].grad = torch.zeros_like(params[at])
    optimizer.step()
    assert set(optimizer.state) == {params[0], params[3]}
    for at, p in enumerate(params):
        torch.testing.assert_close(p.detach(), start[at] * (0.99 if at in (0, 3) else 1))
    assert [group.steps for group in optimizer.report().groups] == [1, 1]


def test_native_scratch_stays_within_the_limit_and_does_not_grow(threads):
    threads(8)
    params = [parameter(64, 256) for _ in range(12)]
    one = train(
        MuonAdamW([muon(*params)], ns_batched=False), [0]
    )._pipeline.backends.native.cpu.scratch_bytes
    optimizer = train(MuonAdamW([muon(*params)]), [0])
    assert optimizer._pipeline.backends.native.cpu.scratch_bytes == 8 * one
    optimizer.param_groups[0]["ns_batch_max_bytes"] = 3 * one + 1
    assert train(optimizer, range(20))._pipeline.backends.native.cpu.scratch_bytes == 3 * one
