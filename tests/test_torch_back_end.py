"""What makes the PyTorch back end fit for a GPU, checked on any device."""

import weakref
from collections import Counter

import pytest
import torch
from benchmarks.device_counts import count
from reference import by_svd, error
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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from muon_adamw import MuonAdamW, _bucket, _tensors, compat
from muon_adamw import zeropower_via_newton_schulz as zeropower
from muon_adamw.backends import adamw as adamw_side
from muon_adamw.backends import (
    compact,
    compiled,
    compiled_adamw,
    iterations,
    muon_rules,
    programs,
    reductions,
)
from muon_adamw.step import nonfinite


class Recorder(TorchDispatchMode):
    """Counts operations, and follows the bytes of the storages that they create."""

    def __init__(self):
        super().__init__()
        self.calls, self.dtypes, self.live, self.peak = Counter(), set(), {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls[function.__name__] += 1
        given = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.ndim > 1:
                self.dtypes.add(tensor.dtype)
            if id(storage := tensor.untyped_storage()) not in given and tensor.dtype != torch.uint8:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Takes every path that tensors outside the host's memory take."""
    for module in (_bucket, _tensors):
        monkeypatch.setattr(module, "on_host", lambda _: False)
    monkeypatch.setattr(programs, "FAST_FLOAT16_DEVICES", {"cpu", "cuda", "mps", "xpu", "meta"})


def recorded_step(groups, **options):
    optimizer = train(MuonAdamW(groups, ns_backend="torch", **options), [0])
    with Recorder() as recorder:
        optimizer.step()
    return recorder


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"normuon_beta2": 0.9, "cautious_decay": True, "track_updates": True}),
        (torch.bfloat16, {"master_weights": True, "lr_scale": "graft_adamw"}),
    ],
    ids=str,
)
def test_operations_grow_with_buckets_and_not_with_parameters(device, dtype, options):
    def calls(layers):
        matrices = [parameter(*shape, dtype=dtype) for shape in layers * [(8, 24), (24, 8)]]
        vectors = [parameter(8, dtype=dtype) for _ in range(layers)]
        counted = recorded_step([muon(*matrices), adamw(*vectors)], **options).calls
        return {name: n for name, n in counted.items() if not name.startswith("empty")}

    assert calls(2) == calls(11)


def test_a_step_reads_from_the_device_once_and_makes_no_matrix_of_another_type(gpu):
    with torch.device("cuda:0"):
        optimizer = train(hybrid(track_updates=True), [0])
    with gpu.counting() as counts, Recorder() as recorder:
        optimizer.step()
    assert len(counts.waits) == 1
    assert not recorder.dtypes & {torch.float64, torch.bfloat16}


@pytest.mark.usefixtures("as_on_a_gpu")
def test_the_device_check_names_a_nan(device):
    optimizer = hybrid(ns_backend="torch")
    give_gradients(optimizer)
    params_of(optimizer)[2].grad[3, 3] = float("nan")
    with pytest.warns(RuntimeWarning, match=r"in group 0, parameter 'twin' \("):
        optimizer.step()


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("value", [float("nan"), -float("inf"), -3e38])
def test_the_device_check_holds_where_the_norm_drops_nan(device, monkeypatch, value):
    def metal_norm(tensors, _):
        return [tensor.abs().nan_to_num(0, float("inf")).amax() for tensor in tensors]

    monkeypatch.setattr(compat, "foreach_norm", metal_norm)
    monkeypatch.setattr(reductions, "FLOAT64_NORM_DEVICES", set())
    monkeypatch.setattr(nonfinite, "NORM_DROPS_NAN", {device.type})
    optimizer = train(hybrid(ns_backend="torch"), [0])
    params_of(optimizer)[2].grad[3, 3] = value
    with pytest.warns(RuntimeWarning, match=r"in group 0, parameter 'twin' \(skip 1"):
        optimizer.step()


def test_unchecked_steps_never_read_a_value_even_from_a_rate_on_the_device():
    with torch.device("meta"):  # Reading any value from it is an error.
        weight = parameter(8, 24)
        weight.grad = torch.randn(8, 24)
        optimizer = MuonAdamW([muon(weight)], lr=torch.tensor(0.1), on_nonfinite="ignore")
    optimizer.step()
    assert optimizer.state[weight]["momentum_buffer"].is_meta


def test_fused_adamw_gets_a_rate_on_the_device_as_float32(monkeypatch):
    rates = []
    monkeypatch.setattr(adamw_side, "FUSED_DEVICES", ("meta",))
    monkeypatch.setattr(adamw_side, "adamw", lambda *_, lr, **__: rates.append(lr.dtype))
    with torch.device("meta"):
        bias = parameter(8, dtype=torch.float64)
        bias.grad = torch.zeros_like(bias)
        MuonAdamW([adamw(bias)], lr=torch.tensor(0.1), on_nonfinite="ignore").step()
    assert rates == [torch.float32]


@pytest.mark.parametrize("fast_float16", [False, True])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((16, 16), {"normuon_beta2": 0.9}),
        ((8, 96), {"cautious_decay": True, "track_updates": True}),
        ((96, 16), {"ns_dtype": torch.float64}),
        ((8, 96), {"lr_scale": "graft_adamw"}),
        ((16, 48), {"muon_transposed": True, "muon_shape": (3, 16, 16), "normuon_beta2": 0.9}),
        ((48, 16), {"muon_split_sizes": (7, 1), "muon_interleaved": True}),
    ],
    ids=str,
)
def test_scratch_stays_within_the_limit(monkeypatch, shape, options, fast_float16):
    monkeypatch.setattr(programs, "FAST_FLOAT16_DEVICES", {"cpu"} if fast_float16 else set())
    params, limit = [parameter(*shape) for _ in range(40)], 100_000
    assert (
        limit / 4
        < recorded_step([muon(*params)], ns_batch_max_bytes=limit, **options).peak
        <= limit
    )


@pytest.mark.parametrize(("side", "share"), [(2048, 1), (4096, 0.625)])
def test_large_symmetric_products_skip_their_upper_blocks(gpu, side, share):
    gpu.arithmetic = False
    with gpu.counting() as counts:
        zeropower(torch.empty(side, 4 * side, device="cuda:0"))
    symmetric, general = 2 * (3 * 4 + 11), 2 * 3 * 4
    assert counts.flops_by_dtype == {torch.float16: (share * symmetric + general) * side**3}


@pytest.mark.parametrize("shape", [(2, 150, 400), (300, 200)], ids=str)
def test_blocked_products_give_the_same_result(device, monkeypatch, shape):
    monkeypatch.setattr(iterations, "SMALLEST_BLOCKED_SIDE", 128)
    matrix = torch.randn(shape)
    assert error(zeropower(matrix, backend="torch"), by_svd(matrix)) < 0.01


def test_fresh_memory_stays_out_of_products_that_always_read_their_addend(gpu, monkeypatch):
    def metal_baddbmm_(addend, left, right, alpha, beta):
        return addend.copy_(torch.baddbmm(addend, left, right, alpha=alpha, beta=0) + beta * addend)

    monkeypatch.setattr(torch.Tensor, "baddbmm_", metal_baddbmm_)
    monkeypatch.setattr(iterations, "SMALLEST_BLOCKED_SIDE", 128)
    monkeypatch.setattr(iterations, "READS_ADDEND_DEVICES", {"cuda"})
    matrix = torch.randn(150, 400)
    assert error(zeropower(matrix.to("cuda:0")).cpu(), by_svd(matrix)) < 0.01


@pytest.mark.parametrize("name", ["torch", "plain"])
def test_inductor_rounds_where_eager_mode_rounds(device, name):
    if (name, device.type) == ("plain", "cpu") and torch.__version__ < "2.11":
        pytest.skip("the C++ code generator of Inductor fails on this graph")
    matrix = torch.randn(2, 8, 24)
    result = zeropower(matrix, compiled=True, backend=name)
    assert error(result, by_svd(matrix)) < 0.05
    if (name, device.type) == ("plain", "cpu") and torch.__version__ < "2.16":
        pytest.skip("older C++ code generators of Inductor ignore emulate_precision_casts")
    assert error(result, zeropower(matrix, backend=name)) < 2e-3


@pytest.fixture
def graphs(monkeypatch):
    """Compiles through Dynamo alone, which is quick, and lists the graphs."""
    made, real = [], torch.compile

    def traced(function, *, options, **settings):
        return real(function, backend=lambda graph, _: made.append(graph) or graph, **settings)

    monkeypatch.setattr(torch, "compile", traced)
    monkeypatch.setattr(programs, "_compiled", {})
    monkeypatch.setattr(compiled, "_warmed_up", set())
    return made


def test_each_shape_compiles_once_however_many_there_are(graphs):
    with torch._dynamo.config.patch(recompile_limit=3):
        for columns in 2 * [2, 3, 4, 5, 6]:
            matrix = torch.randn(2, columns)
            assert error(zeropower(matrix, 1, compiled=True), by_svd(matrix, 1)) < 0.01
    assert len(graphs) == 5


def test_padding_keeps_one_compiled_shape_and_gets_no_state(device, graphs, monkeypatch):
    def run(**options):
        torch.manual_seed(0)
        params = [parameter(8, 24) for _ in range(5)]
        options |= {"ns_backend": "torch", "ns_dtype": torch.float32, "normuon_beta2": 0.9}
        optimizer = MuonAdamW([muon(*params)], ns_batch_size=3, lr=0.1, **options)
        for inactive in (1, 4, 2):
            give_gradients(optimizer, inactive)
            for p in params[:inactive]:
                p.grad = None
            optimizer.step()
        return snapshot(optimizer)

    monkeypatch.setattr(compiled, "DEVICES", {device.type})
    torch.testing.assert_close(run(ns_compile=True), run(), rtol=1e-4, atol=1e-5)
    assert len(graphs) == 1


def test_ns_compile_has_no_effect_on_a_cpu_step(graphs):
    asked, eager = (
        train(hybrid(ns_backend="torch", ns_compile=flag), [0]) for flag in (True, False)
    )
    assert_same(snapshot(asked), snapshot(eager))
    assert not graphs


def test_a_compile_error_reaches_the_caller_before_anything_changes(graphs, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(compiled, "DEVICES", {"cpu"})
    monkeypatch.setattr(torch, "compile", broken)
    optimizer = train(hybrid(ns_backend="torch"), [0])
    optimizer.param_groups[0]["ns_compile"] = True
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="no compiler"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"muon_split_sizes": (40, 24), "cautious_decay": True}),
        (torch.bfloat16, {"master_weights": "remainder", "state_dtype": torch.int8}),
    ],
    ids=str,
)
def test_one_graph_holds_the_whole_step_and_follows_a_schedule(graphs, monkeypatch, dtype, options):
    def run(**more):
        torch.manual_seed(0)
        params = [parameter(64, 96, dtype=dtype) for _ in range(2)]
        settings = {"ns_backend": "torch", "lr_scale": "graft_adamw", "track_updates": True}
        optimizer = MuonAdamW([muon(*params)], **settings, **options, **more)
        for step in range(3):
            optimizer.param_groups[0].update(lr=0.1 / (1 + step), momentum=0.9 - step / 10)
            train(optimizer, [step])
        return torch.stack(params).detach().float(), optimizer.report().groups[0].update_ratio

    monkeypatch.setattr(compiled, "DEVICES", {"cpu"})
    (weights, ratio), (expected, expected_ratio) = run(ns_compile=True), run()
    assert len(graphs) == 1
    assert error(weights, expected) < (1e-5 if dtype == torch.float32 else 1e-3)
    assert ratio == pytest.approx(expected_ratio, rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((12, 16, 40), {"muon_shape": (12, 16, 40), "normuon_beta2": 0.9}),
        ((12, 40, 16), {"muon_shape": (12, 16, 40), "muon_transposed": True}),
        ((192, 40), {"muon_shape": (12, 16, 40), "muon_split_sizes": (9, 7)}),
        ((12, 16, 40), {"muon_shape": (12, 16, 40), "state_dtype": torch.int8}),
    ],
    ids=str,
)
def test_one_large_stack_is_cut_to_fit_the_limit(shape, options):
    def run(**limit):
        torch.manual_seed(0)
        group = muon(parameter(*shape), lr_scale="graft_adamw", **options, **limit)
        optimizer = train(MuonAdamW([group], ns_backend="torch"), [0])
        with Recorder() as recorder:
            optimizer.step()
        return recorder.peak, snapshot(optimizer)

    (whole_peak, whole), (peak, pieces) = run(), run(ns_batch_max_bytes=80_000)
    assert peak <= 80_000 < whole_peak
    torch.testing.assert_close(pieces, whole, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"lr_scale": "graft_adamw", "muon_shape": (2, 12, 40), "muon_split_sizes": (8, 4)}],
    ids=str,
)
def test_large_matrices_go_straight_into_their_weights(gpu, monkeypatch, options):
    def run():
        torch.manual_seed(0)
        with torch.device("cuda:0"):
            group = muon(parameter(24, 40), parameter(24, 40), **options)
        with gpu.counting() as counts:
            optimizer = train(MuonAdamW([group], lr=0.1, weight_decay=0.3), [0, 1])
        return counts.launches_by_operation["addr_"], snapshot(optimizer)

    before, expected = run()
    monkeypatch.setattr(muon_rules, "SMALLEST_DIRECT_MATRIX", 1)
    launches, found = run()
    assert (before, launches) == (0, 16 if options else 4)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_channels_last_costs_no_more_launches(gpu):
    def run(layout):
        torch.manual_seed(0)
        with torch.device("cuda:0"):
            params = [
                torch.nn.Parameter(torch.randn(8, 4, 3, 3).to(memory_format=layout))
                for _ in range(5)
            ]
        optimizer = train(MuonAdamW([muon(*params, muon_shape=(8, 36))], lr=0.1), [0])
        for p in params:
            p.grad = p.grad.contiguous(memory_format=layout)
        with gpu.counting() as counts:
            optimizer.step()
        return counts.launches, torch.stack(params).detach().cpu()

    (launches, found), (usual, expected) = run(torch.channels_last), run(torch.contiguous_format)
    assert launches == usual
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("steps", [5, 8])
def test_global_matmul_settings_change_no_bit_and_are_put_back(gpu, steps):
    matmul, gradient = torch.backends.cuda.matmul, torch.randn(32, 256).cuda(0)
    names = "allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation", "fp32_precision"

    def update_under(*values):
        for name, value in zip(names, values, strict=True):
            setattr(matmul, name, value)
        update = update_of(gradient, ns_steps=steps)
        assert tuple(getattr(matmul, name) for name in names) == values
        return update

    defaults = [getattr(matmul, name) for name in names]
    try:
        assert torch.equal(update_under(True, True, "tf32"), update_under(False, False, "ieee"))
    finally:
        update_under(*defaults)


def test_flushed_subnormals_cost_no_accuracy(gpu):
    """At a norm of 1, a third of this matrix would be subnormal in float16."""
    gpu.flushes_subnormals = True
    matrix = torch.randn(128, 4096) * torch.arange(1.0, 129).unsqueeze(1) ** -1.1
    assert error(update_of(matrix.cuda(0)), by_svd(matrix)) < 0.01


def test_the_counts_stay_below_those_of_pytorchs_muon(gpu):
    peer, ours = (
        count("gpt2", name) for name in ("torch.optim.Muon and fused AdamW", "AutoMuonAdamW")
    )
    assert ours.launches < 0.35 * peer.launches
    assert ours.bytes_outside_products < 0.92 * peer.bytes_outside_products


def test_the_pieces_of_a_compact_adamw_parameter_share_one_graph(graphs, monkeypatch):
    def run(**more):
        torch.manual_seed(0)
        group = adamw(parameter(192, 64, dtype=torch.bfloat16), amsgrad=True, maximize=True)
        storage = {"master_weights": True, "state_dtype": torch.bfloat16}
        optimizer = MuonAdamW([group], lr=0.1, ns_backend="torch", **storage, **more)
        return snapshot(train(optimizer, [0, 1]))[1][0]

    monkeypatch.setattr(compiled, "DEVICES", {"cpu"})
    monkeypatch.setattr(compiled_adamw, "SMALLEST_COMPILED", 1)
    monkeypatch.setattr(compact, "_HOST_PIECE", 64 * 64)
    found, expected = run(ns_compile=True), run()
    assert len(graphs) == 1
    assert found["step"] == 2
    for name in ("master_weight", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        assert error(found[name], expected[name]) < 2e-4, name


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("master_weights", [True, "remainder", "stochastic"])
def test_a_half_precision_model_is_decoded_within_the_limit(state_dtype, master_weights):
    matrices = [parameter(32, 130, dtype=torch.bfloat16) for _ in range(8)]
    groups = [muon(*matrices), adamw(parameter(1000, 70, dtype=torch.bfloat16), amsgrad=True)]
    storage = {"state_dtype": state_dtype, "master_weights": master_weights}
    assert 100_000 < recorded_step(groups, ns_batch_max_bytes=400_000, **storage).peak <= 400_000
