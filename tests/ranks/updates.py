"""Every layout, view and option gives the update that the formulas give."""

import itertools
from unittest import mock

import pytest
import reference
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from muon_adamw import MuonAdamW

from .common import (
    EXACT,
    assert_same_on_all_ranks,
    assert_to_rounding,
    counted_collectives,
    give_gradient,
    give_noise,
    mesh_of,
    noise,
    on_ranks,
    parameter,
    whole,
)

VIEWS = [
    ((12, 8), {}),
    ((7, 13), {}),
    ((2, 9), {}),  # Leaves some ranks with nothing.
    ((1, 5), {}),
    ((12, 5), {"muon_shape": (3, 4, 5)}),
    ((24, 5), {"muon_shape": (3, 4, 2, 5)}),
    ((10, 6), {"muon_shape": (3, 5, 4)}),  # Matrices end in the middle of a stored row.
    ((11, 6), {"muon_split_sizes": (5, 3, 3)}),
    ((20, 6), {"muon_shape": (4, 5, 6), "muon_split_sizes": (3, 2)}),
    ((12, 7), {"muon_split_sizes": (1, 2), "muon_interleaved": True}),
    ((5, 12), {"muon_transposed": True, "muon_shape": (3, 4, 5)}),
    ((5, 6, 4), {"muon_shape": (5, 2, 3, 4)}),
    ((6, 4, 3, 3), {"muon_shape": (6, 36)}),
    (
        (4, 5, 6),
        {
            "muon_transposed": True,
            "muon_shape": (4, 6, 5),
            "muon_split_sizes": (1, 1),
            "muon_interleaved": True,
        },
    ),
]
VARIANTS = [
    {},
    {"normuon_beta2": 0.9, "cautious_decay": True, "ns_batch_max_bytes": 1},
    {"ns_backend": "torch", "normuon_beta2": 0.9, "cautious_decay": True, "maximize": True},
    {"nesterov": False, "maximize": True, "lr_scale": "spectral", "ns_batch_size": 2},
    {"lr_scale": "graft_adamw", "ns_batch_max_bytes": 1},
    {"lr_scale": "graft_adamw", "ns_backend": "torch", "normuon_beta2": 0.9, "nesterov": False},
    {"ns_backend": "plain", "ns_coefficients": "polar_express", "lr": torch.tensor(0.5).double()},
]


def check_against_formulas(places, variants=VARIANTS, groups_of_ranks=(None,), **settings):
    """Steps every view under every (mesh, placements), once for each variant of the options."""
    cases = list(itertools.product(VIEWS, places))
    for variant in variants:
        groups, references = [], []
        for seed, ((shape, view), place) in enumerate(cases):
            weight = noise(shape, seed)
            groups.append({"params": [parameter(weight, *place)], "algorithm": "muon", **view})
            references.append(reference.Muon(weight, **EXACT | variant | view))
        optimizer = MuonAdamW(groups, **EXACT | variant, **settings)
        params = [group["params"][0] for group in groups]
        for step in (1, 2):
            for at, (p, formulas) in enumerate(zip(params, references, strict=True)):
                give_gradient(p, gradient := noise(p.shape, 1000 * step + at))
                formulas.step(gradient)
            optimizer.step()
        for p, formulas in zip(params, references, strict=True):
            assert_to_rounding(p, formulas.weight)
            assert_to_rounding(optimizer.state[p]["momentum_buffer"], formulas.momentum)
        names = ["row_second_moment"] * ("normuon_beta2" in variant)
        names += ["graft_statistics"] * (variant.get("lr_scale") == "graft_adamw")
        state = [optimizer.state[p][name] for p in params for name in names]
        for group in groups_of_ranks:
            assert_same_on_all_ranks(params + state, group)


@on_ranks(2, 3, 4)
def every_view_on_a_line_of_ranks():
    check_against_formulas([(mesh_of(), [Shard(0)]), (mesh_of(), [Shard(1)])])


@on_ranks(2)
def the_rational_methods_on_shards_and_replicas():
    variants = [
        {"ns_method": "halley", "lr_scale": "graft_adamw"},
        {"ns_method": "zolotarev", "ns_backend": "torch"},
    ]
    places = [(mesh_of(), [Shard(0)]), (None, None)]
    check_against_formulas(places, variants, process_group=dist.group.WORLD)


@on_ranks(2)
def every_view_when_replicated_or_packed():
    check_against_formulas([(mesh_of(), [Replicate()]), (None, None)])
    if torch.__version__ >= "2.16":  # The `full_tensor` of 2.11 cannot gather this placement.
        check_against_formulas([(mesh_of(), [_StridedShard(0, split_factor=2)])])


@on_ranks(4)
def every_view_on_a_grid_of_ranks():
    grid = mesh_of(2, 2)
    placements = [
        [Replicate(), Shard(0)],
        [Shard(0), Shard(1)],
        [_StridedShard(0, split_factor=2), Shard(0)],
    ]
    check_against_formulas([(grid, each) for each in placements] + [(grid["outer"], [Shard(1)])])


@on_ranks(5)
def a_grid_within_the_job_needs_no_new_process_group():
    grid = DeviceMesh("cpu", [[1, 2], [3, 4]])
    if grid.get_coordinate() is not None:
        with mock.patch.object(dist, "new_group", side_effect=AssertionError):
            places = [(grid, [Shard(0), Shard(1)])]
            check_against_formulas(places, [VARIANTS[0], VARIANTS[4]], grid.get_all_groups())
    dist.barrier(dist.new_group())


@on_ranks(2, 3)
def every_view_among_replicas():
    check_against_formulas([(None, None)], process_group=dist.group.WORLD)


def hybrid(place, dtype=torch.float64, **options):
    """Sharded and plain tensors share each group."""
    shapes = [(48, 40), (40, 96), (9, 16), (30, 8), (2,), (5,)]
    places = [place, place, (None, None), place, place, (None, None)]
    params = [
        parameter(noise(shape, 7, dtype), *at) for shape, at in zip(shapes, places, strict=True)
    ]
    groups = [
        {"params": params[:3], "algorithm": "muon"},
        {"params": params[3:], "algorithm": "adamw", "amsgrad": True},
    ]
    return params, MuonAdamW(groups, **options)


def sharded_and_replicated():
    return [((mesh_of(), [Shard(0)]), {}), ((None, None), {"process_group": dist.group.WORLD})]


@on_ranks(2, 3, 4)
def both_sides_and_their_report_match_one_process():
    ways = sharded_and_replicated()
    if dist.get_world_size() == 4:
        ways.append(((mesh_of(2, 2), [Replicate(), Shard(0)]), {}))
    for place, settings in ways:
        params, optimizer = hybrid(place, **EXACT, track_updates=True, **settings)
        twins, alone = hybrid((None, None), **EXACT, track_updates=True)
        for step in range(3):
            for each, stepper in ((params, optimizer), (twins, alone)):
                give_noise(each, step)
                each[step].grad = None
                stepper.step()
            assert optimizer.report().to_dict() == pytest.approx(alone.report().to_dict(), rel=1e-9)
        assert [group.backend for group in optimizer.report().groups] == ["native", "fused"]
        for p, twin in zip(params, twins, strict=True):
            assert_to_rounding(p, twin)


@on_ranks(2, 3)
def the_default_precision_keeps_the_contract():
    for (place, settings), backend in itertools.product(
        sharded_and_replicated(), ("auto", "torch")
    ):
        options = {"lr": 1.0, "weight_decay": 0.0, "lr_scale": "none", "ns_backend": backend}
        params, optimizer = hybrid(place, torch.float32, **options, **settings)
        before = [whole(p) for p in params]
        give_noise(params, 0)
        optimizer.step()
        for p, old in zip(params[:3], before[:3], strict=True):
            exact = reference.by_svd(whole(p.grad))
            plain = reference.plain_loop(whole(p.grad), torch.bfloat16, emulate=True)
            assert reference.error(old - whole(p), exact) < reference.error(plain, exact) / 3
        assert_same_on_all_ranks(params)


@on_ranks(3)
def master_weights_train_as_in_one_process():
    options = {"lr": 1e-4, "master_weights": True, "ns_dtype": torch.float32}
    for place, settings in sharded_and_replicated():
        params, optimizer = hybrid(place, torch.bfloat16, **options, **settings)
        twins, alone = hybrid((None, None), torch.bfloat16, **options)
        for each, stepper in ((params, optimizer), (twins, alone)):
            for step in range(3):
                give_noise(each, step)
                stepper.step()
                with torch.no_grad():
                    each[0].mul_(0.5)
        for p in params[1:]:
            assert torch.equal(whole(p), whole(optimizer.state[p]["master_weight"]).bfloat16())
        for p, twin in zip(params, twins, strict=True):
            masters = whole(optimizer.state[p]["master_weight"]), alone.state[twin]["master_weight"]
            torch.testing.assert_close(*masters, rtol=0, atol=1e-6)


@on_ranks(2, 3)
def compact_state_trains_as_in_one_process():
    fused = {"muon_transposed": True, "muon_shape": (3, 64, 70)}
    views = [((70, 192), fused), ((96, 50), {"muon_shape": (3, 32, 50)}), ((40, 192), {})]
    ways = [*sharded_and_replicated(), ((mesh_of(), [Shard(1)]), {})]
    storages = [("int8", "remainder"), ("bfloat16", "stochastic"), ("int8", True)]

    def change(place, **options):
        params = [parameter(noise(shape, 0, torch.bfloat16), *place) for shape, _ in views * 2]
        groups = [{"algorithm": "muon", **view} for _, view in views] + 3 * [{"algorithm": "adamw"}]
        groups = [group | {"params": [p]} for group, p in zip(groups, params, strict=True)]
        optimizer, before = MuonAdamW(groups, lr=0.3, **options), list(map(whole, params))
        for step in range(3):
            give_noise(params, step)
            optimizer.step()
        assert_same_on_all_ranks(params)
        return [whole(p).float() - old.float() for p, old in zip(params, before, strict=True)]

    expected = change((None, None), master_weights=True)
    for (place, settings), (state, masters) in itertools.product(ways, storages):
        found = change(place, state_dtype=state, master_weights=masters, **settings)
        assert max(map(reference.error, found, expected)) < 0.1


def collectives_of_a_step(shapes, place=(None, None), **options):
    params = [parameter(noise(shape, 0, torch.float32), *place) for shape in shapes]
    optimizer = MuonAdamW([{"params": params, "algorithm": "muon"}], **options)
    give_noise(params, 0)
    with counted_collectives() as counts:
        optimizer.step()
    return dict(counts)


@on_ranks(2)
def collectives_grow_with_rounds_and_not_with_parameters():
    rows, world = (mesh_of(), [Shard(0)]), dist.group.WORLD
    for count in (3, 40):
        shapes = [(8 + at, 16) for at in range(count)]
        assert collectives_of_a_step(shapes, rows) == {"allreduce": 1, "alltoall_base": 2}
        assert collectives_of_a_step(shapes, process_group=world) == {
            "allreduce": 1,
            "broadcast": 2,
        }
        assert collectives_of_a_step(shapes) == {}
        grafted = collectives_of_a_step(shapes, rows, lr_scale="graft_adamw")
        assert grafted == {"allreduce": 3, "alltoall_base": 2}
    one_each = collectives_of_a_step([(8, 8)] * 6, rows, ns_batch_max_bytes=1)
    assert one_each == {"allreduce": 1, "alltoall_base": 2 * 3}
    heads = collectives_of_a_step([(24, 8)] * 3, rows, muon_shape=(6, 4, 8))
    assert heads == {"allreduce": 1}


@on_ranks(2)
def the_scratch_limit_bounds_the_buffers():
    params = [parameter(noise((16, 16), 0), mesh_of(), [Shard(0)]) for _ in range(200)]
    optimizer = MuonAdamW([{"params": params, "algorithm": "muon"}], ns_batch_max_bytes=100_000)
    give_noise(params, 0)
    optimizer.step()
    assert 0 < len(optimizer._distributed._host_memory) <= 100_000


@on_ranks(3)
def gradients_that_are_placed_otherwise_are_redistributed_together():
    mesh, size = mesh_of(), dist.get_world_size()
    params, optimizer = hybrid((mesh, [Replicate()]), **EXACT)
    twins, alone = hybrid((None, None), **EXACT)
    give_noise(params, 0)
    give_noise(twins, 0)
    params[1].grad = params[1].grad.redistribute(placements=[Shard(1)])
    for at in (0, 3, 4):
        params[at].grad = DTensor.from_local(twins[at].grad / size, mesh, [Partial()])
    with counted_collectives() as counts:
        optimizer.step()
    alone.step()
    assert counts["all_reduce"] == 1
    assert params[0].grad.placements == (Partial(),)
    for p, twin in zip(params, twins, strict=True):
        assert_to_rounding(p, twin)
