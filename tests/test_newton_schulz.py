import pytest
import torch
from reference import by_svd, error, plain_loop
from runs import update_of

from muon_adamw import zeropower_via_newton_schulz as zeropower
from muon_adamw.backends import precision, programs

TOLERANCES = {torch.bfloat16: 0.01, torch.float16: 5e-3, torch.float32: 2e-5, torch.float64: 1e-12}


@pytest.mark.parametrize("given", TOLERANCES, ids=str)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(20, 33), (2, 3, 33, 9)], ids=str)
def test_matches_the_svd_reference_and_leaves_its_input(backend, shape, dtype, given):
    matrix = torch.randn(shape).to(given).requires_grad_()
    before = matrix.detach().clone()
    result = zeropower(matrix, dtype=dtype, backend=backend)
    assert (result.shape, result.dtype, result.requires_grad) == (shape, dtype, False)
    assert error(result, by_svd(before)) < TOLERANCES[dtype]
    assert torch.equal(matrix, before)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (3, 9, 9)], ids=str)
def test_plain_is_the_plain_loop_bit_for_bit(device, shape, dtype):
    matrix = torch.randn(shape)
    assert torch.equal(zeropower(matrix, dtype=dtype, backend="plain"), plain_loop(matrix, dtype))


@pytest.mark.parametrize("eps", [1e-7, 1e-300, 0.0])
@pytest.mark.parametrize("name", ["auto", "torch", "plain"])
def test_zero_stays_zero_and_does_not_disturb_its_neighbours(device, name, eps):
    stack = torch.stack([torch.zeros(9, 20), torch.randn(9, 20)])
    result = zeropower(stack, eps=eps, backend=name)
    assert not result[0].any()
    assert error(result[1], by_svd(stack[1])) < 0.05


@pytest.mark.parametrize(
    ("given", "size"), [(torch.float32, 1e30), (torch.float32, 3e37), (torch.float64, 1e300)]
)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_size_of_the_input_does_not_matter(backend, dtype, given, size):
    matrix = torch.randn(16, 40, dtype=given)
    for scaled in (matrix * size, matrix / size):
        result = zeropower(scaled, eps=0.0, dtype=dtype, backend=backend)
        assert error(result, by_svd(matrix, eps=0)) < max(TOLERANCES[dtype], 1e-6)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_matrix_gives_nan_and_spoils_no_other(backend, bad):
    stack = torch.randn(2, 16, 40)
    stack[0, 3, 4] = bad
    result = zeropower(stack, backend=backend)
    assert result[0].isnan().all()
    assert error(result[1], by_svd(stack[1])) < 0.01


def test_autocast_and_reduced_matmul_precision_have_no_effect(backend, device):
    matrix = torch.randn(64, 200)
    expected = zeropower(matrix, dtype=torch.float32, backend=backend)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            assert torch.equal(zeropower(matrix, dtype=torch.float32, backend=backend), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture
def default_precision():
    def reset():
        torch.set_float32_matmul_precision("highest")
        for setting in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            setting.fp32_precision = "none"

    reset()
    yield
    reset()


@pytest.mark.usefixtures("default_precision")
def test_suspending_tf32_keeps_pytorchs_two_settings_in_agreement():
    torch.set_float32_matmul_precision("high")
    with precision._true_float32("cuda"):
        assert not torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.usefixtures("default_precision")
def test_matmul_precision_still_follows_the_global_setting_afterwards():
    torch.backends.fp32_precision = "tf32"
    zeropower(torch.randn(4, 8), dtype=torch.float32, backend="torch")
    assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_the_gpu_recipe_runs_in_real_float16(monkeypatch):
    monkeypatch.setattr(programs, "FAST_FLOAT16_DEVICES", {"cpu"})
    matrix = torch.randn(3, 12, 40)
    assert 1e-4 < error(update_of(matrix, ns_backend="torch"), by_svd(matrix)) < 0.01


@pytest.mark.parametrize(
    ("matrix", "arguments", "message"),
    [
        ([[1.0]], {}, "pass a tensor"),
        (torch.ones(3), {}, r"shape \(3,\)"),
        (torch.ones(0, 3), {}, "nonempty"),
        (torch.ones(2, 2, dtype=torch.int64), {}, "int64"),
        (torch.ones(2, 2, dtype=torch.complex64), {}, "complex64"),
        (torch.eye(2).to_sparse(), {}, "not dense"),
        (torch.eye(2), {"dtype": torch.int8}, "dtype=torch.int8"),
        (torch.eye(2), {"steps": 0}, "^steps=0"),
        (torch.eye(2), {"steps": 2.5}, "^steps=2.5"),
        (torch.eye(2), {"eps": -1.0}, "^eps=-1.0"),
        (torch.eye(2), {"backend": "fast"}, "^backend='fast'"),
        (torch.eye(2), {"backend": "native", "compiled": True}, "compiles PyTorch"),
        (torch.eye(2, device="meta"), {"backend": "native"}, "no kernels .* on meta"),
    ],
)
def test_bad_arguments_are_named(matrix, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        zeropower(matrix, **arguments)
