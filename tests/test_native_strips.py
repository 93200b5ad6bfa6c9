"""Matrices that the int16 engine takes in several strips, or with its four-product ending."""

import pytest
import reference
import torch
from inputs import correlated_matrix
from runs import assert_same, muon, parameter, snapshot, train, update_of

from muon_adamw import MuonAdamW, _core

pytestmark = pytest.mark.skipif(
    _core.Cpu().instruction_set == "float32", reason="this CPU has no int16 kernel"
)

# The last strip is short. 9 columns are shorter than a panel, and 80 fill their padded rows.
SHAPES = [(130, 700), (1100, 80), (4500, 9), (270, 270)]
VARIANTS = {
    "graft": {"lr_scale": "graft_adamw"},
    "graft, NorMuon": {"lr_scale": "graft_adamw", "normuon_beta2": 0.9},
    "graft, NorMuon, Halley": {
        "lr_scale": "graft_adamw",
        "normuon_beta2": 0.9,
        "ns_method": "halley",
    },
    "fixed scale": {},
}


def two_steps(gradients, **options):
    weight = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = MuonAdamW([muon(weight)], lr=0.01, **options)
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    return snapshot(optimizer)


def uneven(shape):
    """Rows and columns differ in size, so that a strip or a row in the wrong place shows."""
    rows, columns = (torch.logspace(-1, 0, size) for size in shape)
    return rows[:, None] * columns * torch.randn(shape)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_strips_give_the_whole_matrix_its_update_in_any_layout(threads, shape, variant):
    gradients, options = [uneven(shape) for _ in range(2)], VARIANTS[variant]
    threads(1)
    (weight,), _ = found = two_steps(gradients, **options)
    doubles = [gradient.double() for gradient in gradients]
    (exact,), _ = two_steps(doubles, ns_backend="plain", ns_dtype=torch.float64, **options)
    assert reference.error(weight, exact) < 0.005
    threads(3)
    assert_same(two_steps([g.T.contiguous().T for g in gradients], **options), found)


@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
@pytest.mark.parametrize("shape", SHAPES[:2], ids=str)
def test_strips_read_and_write_compact_state(shape, storage):
    gradients = [uneven(shape).bfloat16() for _ in range(2)]
    compact = {"state_dtype": getattr(torch, storage), "master_weights": "remainder"}
    (weight,), _ = two_steps(gradients, **compact)
    (exact,), _ = two_steps([gradient.float() for gradient in gradients])
    assert reference.error(weight, exact) < 0.03


@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_a_huge_entry_in_the_last_strip_rescales_all_strips(shape):
    gradient = torch.randn(shape)
    gradient[-1, -1] = 40.0
    assert reference.error(update_of(gradient * 2.0**27), update_of(gradient)) < 1e-5
    assert reference.error(update_of(gradient * 2.0**90), update_of(gradient)) < 1e-5


@pytest.mark.parametrize("seed", range(12))
def test_the_four_product_ending_on_repeated_rows_and_columns(seed):
    block = correlated_matrix(seed, 150)
    matrix = block.repeat(-(-128 // block.size(0)), -(-400 // block.size(1)))[:150]
    assert reference.error(update_of(matrix), reference.plain_loop(matrix, torch.float64)) < 0.05


@pytest.mark.parametrize(("shape", "most"), [((512, 512), 3.7), ((512, 768), 3), ((256, 1024), 2)])
def test_scratch_is_a_small_multiple_of_the_matrix(threads, shape, most):
    threads(1)
    weight = parameter(*shape)
    optimizer = train(MuonAdamW([muon(weight)], lr_scale="graft_adamw"), [0])
    assert optimizer._pipeline.backends.native.cpu.scratch_bytes <= most * weight.nbytes
