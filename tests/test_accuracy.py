"""The accuracy contract, for every arithmetic."""

import functools
import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from inputs import (
    correlated_matrix,
    demo_gradients,
    distilgpt2_layers,
    hard_matrices,
    with_spectrum,
)
from reference import allowed_error, by_svd, error, plain_loop
from runs import update_of

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
# Its first step nearly cancels on a matrix of rank one.
CUBIC = ((3.3656576, -3.3420992, 0.0), (2.5744352, -1.4957376, 0.0), (2.5368962, -1.431257, 0.0))
TABLES = [
    *(("jordan", steps) for steps in range(1, 13)),
    ("polar_express", 5),
    ("you", 5),
    (CUBIC, 3),
    ((2.0, -1.5, 0.5), 12),
    ("deepseek_v4", 10),
    ("cubic5", 5),
]


def result_of(route, matrix, dtype, steps=5, coefficients="jordan"):
    if route.device == "mps" and dtype == torch.float64:
        pytest.skip("Apple GPUs have no float64")
    matrix = matrix.to(route.device, torch.promote_types(dtype, torch.float32))
    options = {"ns_steps": steps, "ns_coefficients": coefficients, "ns_dtype": dtype}
    return update_of(matrix, ns_backend=route.backend, **options)


def assert_contract(route, matrix, dtype, steps=5, coefficients="jordan"):
    iteration = {"steps": steps, "coefficients": coefficients}
    exact = plain_loop(matrix, torch.float64, **iteration)
    found = error(result_of(route, matrix, dtype, **iteration), exact)
    assert found <= allowed_error(matrix, dtype, exact, **iteration)


@functools.cache
def hard_cases(shape, dtype, steps, coefficients):
    iteration = {"steps": steps, "coefficients": coefficients}
    cases = []
    for name, matrix in hard_matrices(*shape).items():
        # An SVD would invent singular values of 1e-16, which many steps make visible.
        exact = plain_loop(matrix, torch.float64, **iteration)
        cases.append((name, matrix, exact, allowed_error(matrix, dtype, exact, **iteration)))
    return cases


def assert_contract_on_hard_inputs(route, shape, dtype, steps=5, coefficients="jordan"):
    beyond = {
        name: (found, allowed)
        for name, matrix, exact, allowed in hard_cases(shape, dtype, steps, coefficients)
        if not (found := error(result_of(route, matrix, dtype, steps, coefficients), exact))
        <= allowed
    }
    assert not beyond


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(200, 600), (270, 270)], ids=str)
def test_hard_inputs(route, shape, dtype):
    assert_contract_on_hard_inputs(route, shape, dtype)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("steps", range(1, 13))
def test_hard_inputs_at_any_number_of_steps(route, steps, dtype):
    assert_contract_on_hard_inputs(route, (64, 160), dtype, steps)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("coefficients", "steps"),
    [
        ("polar_express", 5),
        ("you", 5),
        ((1.5, -0.5, 0.0), 12),
        ((2.0, -1.5, 0.5), 8),
        (((7.0, -19.0, 13.4), (4.0, -2.8, 0.5), (2.0, -1.2, 0.25)), 3),
    ],
    ids=str,
)
def test_hard_inputs_with_other_coefficients(route, coefficients, steps, dtype):
    assert_contract_on_hard_inputs(route, (100, 280), dtype, steps, coefficients)


@settings(max_examples=60)
@given(
    short=st.integers(1, 150),
    extra=st.sampled_from([0, 1, 7, 100, 700]),
    tall=st.booleans(),
    rank=st.integers(1, 150),
    decay=st.floats(0, 3),
    scale=st.integers(-12, 4),
    steps=st.integers(1, 12),
    dtype=st.sampled_from(DTYPES),
)
def test_random_spectra(route, short, extra, tall, rank, decay, scale, steps, dtype):
    torch.manual_seed(short + extra)
    spectrum = torch.arange(1.0, short + 1) ** -decay * (torch.arange(short) < rank)
    matrix = with_spectrum(spectrum * 10.0**scale, short + extra)
    matrix = matrix.T.contiguous() if tall else matrix
    steps = min(steps, 5) if dtype == torch.float64 else steps
    exact = by_svd(matrix, steps)
    allowed = allowed_error(matrix, dtype, exact, steps=steps)
    assert error(result_of(route, matrix, dtype, steps), exact) <= allowed


@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    table=st.sampled_from(TABLES),
    dtype=st.sampled_from([torch.bfloat16, *DTYPES]),
)
def test_correlated_rounding_errors(route, seed, table, dtype):
    coefficients, steps = table
    assume(dtype != torch.float64 or steps <= 5)
    assert_contract(route, correlated_matrix(seed, 120), dtype, steps, coefficients)


@settings(max_examples=150)
@given(seed=st.integers(0, 2**32))
def test_correlated_rounding_errors_by_default(route, seed):
    assert_contract(route, correlated_matrix(seed, 60), torch.bfloat16)


@pytest.mark.parametrize(
    ("rows", "copies", "columns", "dtype", "steps", "coefficients"),
    [
        (11, 2, 24, torch.bfloat16, 5, "you"),
        (43, 4, 768, torch.bfloat16, 5, "polar_express"),
        (2, 150, 330, torch.bfloat16, 9, "jordan"),
        (3, 100, 330, torch.bfloat16, 10, "jordan"),
        (2, 48, 96, torch.bfloat16, 12, "jordan"),
        (1, 300, 300, torch.float32, 5, "jordan"),
        (2, 40, 200, torch.float32, 7, "jordan"),
        (2, 40, 200, torch.float16, 10, "jordan"),
    ],
    ids=str,
)
def test_repeated_rows(route, rows, copies, columns, dtype, steps, coefficients):
    matrix = torch.randn(rows, columns).repeat(copies, 1)
    assert_contract(route, matrix, dtype, steps, coefficients)


@pytest.mark.parametrize(("side", "steps"), [(41, 6), (60, 7), (137, 8), (137, 9), (100, 11)])
def test_a_null_direction_that_every_rounding_error_points_into(route, side, steps):
    assert_contract(route, side * torch.eye(side) - 1, torch.bfloat16, steps)


def test_steep_steps_in_a_row(route):
    table = ((3.89, -2.77, 0.51), (4.04, -2.81, 0.5), (0.91, -0.13, 0.0), (2.73, -5.36, 3.41))
    table += ((5.23, -21.92, 25.22), (3.29, -2.37, 0.46), (2.75, -2.93, 0.82))
    for rank in range(1, 13):
        assert_contract(route, torch.eye(rank).repeat(2, 2), torch.bfloat16, len(table), table)


def test_polar_express_keeps_the_singular_values_of_paired_rows_in_bounds(route):
    matrix = torch.randn(128, 512).repeat_interleave(2, 0) + 0.01 * torch.randn(256, 512)
    result = result_of(route, matrix, torch.bfloat16, coefficients="polar_express")
    assert torch.linalg.matrix_norm(result.cpu(), 2).item() == pytest.approx(1.14, abs=0.01)


@pytest.mark.parametrize(("rows", "copies", "columns"), [(11, 2, 88), (70, 8, 560)])
def test_the_default_restarts_on_repeated_rows(route, rows, copies, columns):
    """In a single run they come out 2% to 5% wrong, and now and then beyond the contract."""
    matrix = torch.randn(rows, columns).repeat(copies, 1)
    assert error(result_of(route, matrix, torch.bfloat16), by_svd(matrix)) < 0.012


@pytest.mark.parametrize("seed", range(4))
def test_jitter_that_float16_sees_and_bfloat16_does_not(route, seed):
    """Each matrix lies on a boundary between two float16 numbers."""
    torch.manual_seed(seed)
    first = 0.125 + (8 * seed + 0.5) * 2.0**-13
    matrix = torch.tensor([first, math.sqrt(1 / 24 - first**2)]).repeat(6, 4)
    assert_contract(route, matrix * (1 + 1e-5 * torch.randn(6, 8)), torch.bfloat16)


@pytest.mark.parametrize("shape", [(9, 300), (300, 9), (3, 50), (400, 130)], ids=str)
def test_steps_of_mixed_precision_keep_their_bits_across_threads_and_layouts(threads, shape):
    matrix = torch.randn(shape)
    threads(1)
    expected = update_of(matrix, ns_steps=12)
    threads(3)
    assert torch.equal(update_of(matrix.T.contiguous().T, ns_steps=12), expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (2, 100_003), (50_001, 7), (17, 33)])
def test_extreme_shapes(route, shape):
    matrix = torch.randn(shape)
    assert error(result_of(route, matrix, torch.bfloat16), by_svd(matrix)) < 0.01


def test_a_matrix_large_enough_for_blocked_symmetric_products(route):
    matrix = torch.randn(1030, 1600) * torch.arange(1.0, 1031).unsqueeze(1) ** -0.5
    exact = plain_loop(matrix, torch.float32)
    assert error(result_of(route, matrix, torch.bfloat16), exact) < 0.01


@pytest.fixture(scope="module")
def real_gradients():
    layers = distilgpt2_layers()
    first, last = layers[0], layers[-1]
    gradients = {
        "query": first.attn.c_attn.weight.grad[:, :768],
        "one head of keys": last.attn.c_attn.weight.grad[:, 768:832],
        "thin slice": last.attn.c_proj.weight.grad[:8],
        "down": last.mlp.c_proj.weight.grad,
    }
    return {
        name: (gradient.contiguous(), plain_loop(gradient, torch.float64), {})
        for name, gradient in gradients.items()
    }


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_real_gradients(route, real_gradients, dtype):
    for name, (gradient, exact, plain_errors) in real_gradients.items():
        if dtype.itemsize == 2 and dtype not in plain_errors:
            plain_errors[dtype] = error(plain_loop(gradient, dtype, emulate=True), exact)
        allowed = {
            torch.bfloat16: plain_errors.get(dtype, 0) / 3,
            torch.float16: max(2 * plain_errors.get(dtype, 0), 5e-3),
            torch.float32: 2e-5,
            torch.float64: 1e-12,
        }[dtype]
        assert error(result_of(route, gradient, dtype), exact) <= allowed, name


@pytest.mark.parametrize("method", ["halley", "zolotarev"])
def test_rational_methods_on_real_gradients(real_gradients, method):
    for name, (gradient, *_) in real_gradients.items():
        exact = by_svd(gradient, method=method)
        assert error(update_of(gradient, ns_method=method), exact) <= 5e-3, name


@pytest.mark.parametrize("coefficients", ["jordan", "polar_express", "you"])
def test_gradients_of_the_demo_model(route, coefficients):
    gradients = demo_gradients()
    assert len(gradients) == 18
    for name, gradient in gradients.items():
        exact = plain_loop(gradient, torch.float64, coefficients=coefficients)
        plain = plain_loop(gradient, torch.bfloat16, coefficients=coefficients, emulate=True)
        result = result_of(route, gradient, torch.bfloat16, coefficients=coefficients)
        assert error(result, exact) <= error(plain, exact) / 3, name
