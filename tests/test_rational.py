"""The rational methods and the named tables, against their formulas on singular values."""

import copy
import functools

import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from inputs import correlated_matrix, demo_gradients, hard_matrices
from reference import by_svd, error
from runs import assert_same, hybrid, muon, parameter, snapshot, train, update_of

from muon_adamw import MuonAdamW, _core, zeropower_via_newton_schulz

METHODS = ["halley", "zolotarev"]
BOUNDS = {torch.bfloat16: 5e-2, torch.float16: 5e-3, torch.float32: 2e-3, torch.float64: 1e-10}
each_method = pytest.mark.parametrize("method", METHODS)
each_backend = pytest.mark.parametrize("ns_backend", ["native", "torch"])


def error_of(matrix, method, dtype=torch.bfloat16, exact=None, **options):
    matrix = matrix.to(torch.promote_types(dtype, torch.float32))
    result = update_of(matrix, ns_method=method, ns_dtype=dtype, **options)
    return error(result, by_svd(matrix, method=method) if exact is None else exact)


@functools.cache
def hard_cases(method):
    matrices = [*hard_matrices(17, 300).items(), *hard_matrices(70, 70).items()]
    matrices += [(f"centring {side}", side * torch.eye(side) - 1) for side in (9, 17, 60)]
    return [(name, matrix, by_svd(matrix, method=method)) for name, matrix in matrices]


@each_method
@each_backend
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_hard_inputs(method, ns_backend, dtype):
    for name, matrix, exact in hard_cases(method):
        assert error_of(matrix, method, dtype, exact, ns_backend=ns_backend) <= BOUNDS[dtype], name


@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    method=st.sampled_from(METHODS),
    dtype=st.sampled_from([torch.bfloat16, torch.bfloat16, *BOUNDS]),
    ns_backend=st.sampled_from(["native", "native", "torch", "plain"]),
)
def test_correlated_rounding_errors(seed, method, dtype, ns_backend):
    matrix = correlated_matrix(seed, 100)
    assert error_of(matrix, method, dtype, ns_backend=ns_backend) <= BOUNDS[dtype]


@each_method
def test_real_gradients(method):
    for name, gradient in list(demo_gradients().items())[:6]:
        assert error_of(gradient, method) <= 5e-3, name


@each_method
@each_backend
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (4, 4), (16, 16), (20_001, 7), (33, 17)])
def test_extreme_shapes(method, ns_backend, shape):
    assert error_of(torch.randn(shape), method, ns_backend=ns_backend) <= 5e-3


@each_method
@pytest.mark.parametrize("backend", ["native", "torch", "plain"])
def test_each_matrix_of_a_stack_keeps_to_itself_at_any_size(method, backend):
    matrix = torch.randn(12, 20)
    stack = torch.stack([matrix * size for size in (1, 1e30, 1e-30, 0, torch.nan, torch.inf)])
    result = zeropower_via_newton_schulz(
        stack, 5, 0.0, torch.float32, backend=backend, method=method
    )
    assert error(result[:3], by_svd(matrix, eps=0, method=method).expand(3, -1, -1)) < 1e-5
    assert not result[3].any()
    assert result[4:].isnan().all()


@pytest.mark.parametrize(
    ("method", "least", "spread"), [("halley", 0.003, 0.48), ("zolotarev", 0.002, 0.155)]
)
def test_singular_values_land_in_the_stated_range(method, least, spread):
    small = torch.logspace(torch.tensor(least).log10(), -0.16, 300, dtype=torch.float64)
    pairs = torch.diag_embed(torch.stack([small, (1 - small**2).sqrt()], 1))
    values = zeropower_via_newton_schulz(pairs, dtype=torch.float64, method=method).diagonal(
        0, 1, 2
    )
    assert (values - 1).abs().max().item() == pytest.approx(spread, abs=2e-3)


@each_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_bits_depend_on_neither_threads_nor_layout_nor_company(threads, method, dtype):
    """The side makes several blocks of several rows, and several tasks for each."""
    matrix, options = torch.randn(300, 330), {"ns_method": method, "ns_dtype": dtype}
    threads(1)
    expected = update_of(matrix, **options)
    assert error(expected, by_svd(matrix, method=method)) <= 5e-3
    threads(3)
    assert torch.equal(update_of(matrix.T.contiguous().T, **options), expected)
    assert torch.equal(update_of(torch.stack([matrix.flip(0), matrix]), **options)[1], expected)


@each_method
def test_bits_do_not_depend_on_the_int16_instruction_set(monkeypatch, method):
    matrix, results = torch.randn(50, 300), []
    for name in set(_core.Cpu.instruction_sets()) - {"float32"}:
        monkeypatch.setenv("MUON_ADAMW_ISA", name)
        results.append(update_of(matrix, ns_method=method))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    "options",
    [
        {"ns_method": "halley", "lr_scale": "graft_adamw"},
        {"ns_method": "zolotarev", "lr_scale": "graft_adamw", "muon_split_sizes": (20, 4)},
        {"ns_method": "halley", "lr_scale": "graft_adamw", "normuon_beta2": 0.9},
        {"ns_method": "zolotarev", "normuon_beta2": 0.9, "ns_eps": 2.0},
        {"ns_coefficients": "cubic5"},
        {"ns_coefficients": "deepseek_v4"},
    ],
    ids=str,
)
def test_steps_follow_the_reference(backend, options):
    weight, options = parameter(24, 50), options | {"lr": 0.05, "weight_decay": 0.0}
    start, expected = weight.detach().cpu().clone(), reference.Muon(weight, **options)
    optimizer = MuonAdamW([muon(weight, ns_backend=backend, **options)])
    for _ in range(3):
        weight.grad = torch.randn_like(weight) / torch.arange(1.0, 25).unsqueeze(1)
        optimizer.step()
        expected.step(weight.grad)
    allowed = 1e-3 if "ns_method" in options else 2e-2  # Polynomials run in float16 on a GPU.
    assert error(weight.cpu() - start, expected.weight - start) < allowed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_method": "halley", "ns_steps": 3}, "ns_steps=3 does not apply to ns_method='halley'"),
        ({"ns_method": "zolotarev", "ns_coefficients": "you"}, "ns_coefficients='you' does not"),
        ({"ns_method": "newton"}, "use 'quintic', 'halley' or 'zolotarev'"),
        ({"ns_coefficients": "deepseek_v4", "ns_steps": 8}, "has 10 steps but ns_steps=8"),
    ],
    ids=str,
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hybrid(**options)


@pytest.mark.parametrize("saved", ["quintic", "zolotarev", None])
def test_a_resumed_run_keeps_its_method_and_one_without_the_key_is_quintic(saved):
    first, resumed = train(hybrid(ns_method=saved or "quintic"), [0]), hybrid(ns_method="halley")
    checkpoint = copy.deepcopy(first.state_dict())
    for group in checkpoint["param_groups"] if saved is None else ():
        del group["ns_method"]
    resumed.load_state_dict(checkpoint)
    for group, source in zip(resumed.param_groups, first.param_groups, strict=True):
        assert group["ns_method"] == (saved or "quintic")
        for weight, value in zip(group["params"], source["params"], strict=True):
            weight.detach().copy_(value.detach())
    assert_same(snapshot(train(resumed, [1])), snapshot(train(first, [1])))
