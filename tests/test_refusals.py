"""Bad input is refused with its cause and its fix, and nothing changes."""

import pytest
import torch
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
)

from muon_adamw import MuonAdamW

BUFFER = torch.zeros(8, 8)
SHARED = parameter(4, 4)


def named(tensor):
    return ("culprit", tensor)


BAD_GROUPS = [
    ({"params": [parameter(2, 2)]}, "has no algorithm.*from_model"),
    (muon(parameter(2, 2), algorithm="sgd"), "algorithm='sgd'.*'muon' or 'adamw'"),
    (muon(lr=-1), "lr=-1.*at least 0"),
    (muon(lr=float("nan")), "lr=nan"),
    (muon(lr=torch.ones(2)), r"lr=\(1.0, 1.0\)"),
    (muon(lr="1e-3"), "lr='1e-3'.*number"),
    (muon(momentum=1.0, ns_steps=True), r"(?=.*momentum=1.0.*\[0, 1\))(?=.*ns_steps=True)"),
    (muon(ns_dtype=torch.int8), "ns_dtype='int8'"),
    (muon(ns_batch_size=0), "ns_batch_size=0"),
    (muon(ns_batch_max_bytes=-5), "ns_batch_max_bytes=-5"),
    (muon(nesterov="no"), "nesterov='no'.*True or False"),
    (muon(lr_scale="rms"), "lr_scale='rms'.*'spectral'"),
    (muon(normuon_beta2=1), "normuon_beta2=1"),
    (muon(ns_coefficients="you", ns_steps=6), "has 5 steps but ns_steps=6"),
    (muon(ns_coefficients=2 * [(1.5, -0.5, 0)]), "has 2 steps but ns_steps=5"),
    (muon(ns_coefficients=(3.4445, 4.775, 2.0315)), r"diverges on \[0, 1\]"),
    (muon(ns_coefficients=(4.0, -4.775, 2.0315)), "diverges"),
    (muon(ns_coefficients=(float("nan"), 0, 0)), "diverges"),
    (adamw(betas=(0.9, 1.0)), r"betas=\(0.9, 1.0\)"),
    (adamw(betas=0.9), "betas=0.9.*two numbers"),
    (muon(muon_shapes=(2, 2)), "did you mean muon_shape"),
    (muon(weight_decya=0), "did you mean weight_decay"),
    (muon(adjust_lr_fn="original"), "adjust_lr_fn.*use lr_scale"),
    (muon(use_muon=True), "use_muon.*algorithm="),
    (muon(on_nonfinite="raise"), "whole optimizer"),
    (muon(named(SHARED), ("again", SHARED)), "'culprit' and .*'again' are the same tensor"),
    (
        muon(named(BUFFER[:5].detach()), ("other", BUFFER[4:].detach())),
        "'culprit' and .*share memory",
    ),
    (adamw(named(torch.zeros(3).expand(2, 3))), "'culprit'.*expand"),
    (adamw(named(torch.eye(2).to_sparse())), "'culprit'.*not dense"),
    (muon(named(torch.ones(2, 2, dtype=torch.complex64))), "'culprit'.*complex64.*'adamw'"),
    (adamw(named(torch.ones(2, dtype=torch.int32))), "'culprit'.*int32"),
    (adamw(named(parameter(2, dtype=torch.bfloat16))), "'culprit'.*master_weights=True"),
    (adamw(named(parameter(2) * 2)), "'culprit'.*not a leaf"),
    (adamw(named(torch.nn.UninitializedParameter())), "'culprit'.*forward pass"),
    (adamw(torch.nn.Linear(1, 1)), "parameter 0: it is a Linear"),
    ({"params": {SHARED}, "algorithm": "muon"}, "set has no order"),
    (muon(named(parameter(0, 4))), "'culprit'.*empty"),
    (muon(named(parameter(4)), muon_shape=(2, 2)), "'culprit'.*not a matrix.*adamw"),
    (muon(named(parameter(8, 4, 3, 3))), r"'culprit'.*muon_shape=\(8, 36\)"),
    (muon(named(parameter(4, 4)), muon_shape=(4, 5)), r"'culprit'.*16 elements.*\(4, 5\)"),
    (muon(named(parameter(4, 4)), muon_shape=(16,)), r"muon_shape=\(16,\)"),
    (muon(named(parameter(4, 4)), muon_split_sizes=(1, 2)), "'culprit'.*sums to 3.*sum to 4"),
    (muon(named(parameter(4, 4)), muon_split_sizes=(3,), muon_interleaved=True), "divisor of 4"),
]


@pytest.mark.parametrize(("group", "message"), BAD_GROUPS, ids=[text for _, text in BAD_GROUPS])
def test_a_bad_group_is_refused_when_built_or_added(group, message):
    with pytest.raises((TypeError, ValueError), match=f"^group 1.*{message}"):
        MuonAdamW([adamw(parameter(1)), group])
    optimizer = hybrid()
    before, keys = optimizer.state_dict(), set(group)
    with pytest.raises((TypeError, ValueError), match=f"^group 2.*{message}"):
        optimizer.add_param_group(group)
    assert optimizer.state_dict() == before
    assert set(group) == keys


@pytest.mark.parametrize(
    ("params", "keywords", "message"),
    [
        ([SHARED], {}, "from_model"),
        (torch.nn.Linear(1, 1), {}, "from_model"),
        ([muon(), adamw()], {}, "every group is empty"),
        ([muon(SHARED), adamw(SHARED)], {}, "group 0.*group 1.*same tensor"),
        ([muon(SHARED)], {"algorithm": "muon"}, "each parameter group"),
        ([muon(SHARED)], {"momentun": 0.9}, "did you mean momentum"),
        ([muon(SHARED)], {"colour": 1}, "colour is not an option"),
        ([muon(SHARED)], {"on_nonfinite": "warn"}, "on_nonfinite='warn'"),
        ([muon(SHARED, lr=0.1)], {"lr": -1}, "lr=-1"),
    ],
)
def test_bad_constructor_arguments(params, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MuonAdamW(params, **keywords)


def test_what_only_looks_wrong_is_accepted():
    halves = [torch.nn.Parameter(half) for half in torch.randn(8, 16).split(8, dim=1)]
    extras = {"name": "hidden", "initial_lr": 0.1, "max_lr": 1.0, "layer": 3, "tag": object()}
    optimizer = train(MuonAdamW([muon(*halves, **extras), adamw()]), [0])
    assert optimizer.param_groups[0].items() >= extras.items()
    assert len(optimizer.state) == 2


def test_buffer_handles_of_an_apple_gpu_are_not_taken_for_addresses():
    handles = {}

    class OnAppleGpu(torch.nn.Parameter):
        device = torch.device("mps")

        def data_ptr(self):
            handle = handles.setdefault(self.untyped_storage().data_ptr(), 64 * (len(handles) + 1))
            return handle + self.storage_offset() * self.element_size()

    first, second = torch.zeros(16, 16), torch.zeros(16, 16)
    MuonAdamW([muon(*map(OnAppleGpu, [first[:8], first[8:], second]))])
    with pytest.raises(ValueError, match=r"parameter 0 and .*parameter 2 share memory"):
        MuonAdamW([muon(*map(OnAppleGpu, [first[:9], second, first[8:]]))])


def test_a_weight_at_an_odd_address_trains():
    weight = torch.frombuffer(bytearray(1 + 4 * 64), dtype=torch.float32, offset=1).view(8, 8)
    assert weight.data_ptr() % 4
    train(MuonAdamW([muon(weight.requires_grad_())]), [0])
    assert weight.all()


def replace_state(value):
    def damage(optimizer, p):
        state = optimizer.state[p]
        name = "exp_avg" if "exp_avg" in state else "momentum_buffer"
        state[name] = value(state[name])

    return damage


def set_data(tensor, data):
    tensor.data = data


DAMAGES = {
    "sparse gradient": lambda _, p: setattr(p, "grad", p.grad.to_sparse()),
    "resized gradient": lambda _, p: p.grad.resize_(2, 2),
    "resized weight": lambda _, p: set_data(p, torch.zeros(50, 50)),
    "cast weight": lambda _, p: set_data(p, p.data.double()),
    "half weight": lambda _, p: set_data(p, p.data.bfloat16()),
    "small state": replace_state(lambda state: state[:1].clone()),
    "turned state": replace_state(lambda state: state.T),
    "half state": replace_state(lambda state: state.half()),
    "integer state": replace_state(lambda state: state.int()),
    "sparse state": replace_state(lambda state: state.to_sparse()),
    "meta state": replace_state(lambda state: state.to("meta")),
    "expanded state": replace_state(lambda state: state[:1].expand_as(state)),
    "no state tensor": replace_state(lambda state: None),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("at", "name"), [(2, "twin"), (3, "table")])
def test_a_damaged_tensor_stops_the_step_before_any_change(backend, damage, at, name):
    optimizer = train(hybrid(ns_backend=backend), [0])
    params = params_of(optimizer)
    DAMAGES[damage](optimizer, params[at])
    others = [t for p in params if p is not params[at] for t in (p, *optimizer.state[p].values())]
    before = [tensor.detach().clone() for tensor in [params[at], *others]]
    versions = [p._version for p in params]
    with pytest.raises((RuntimeError, ValueError), match=f"parameter '{name}'"):
        optimizer.step()
    assert_same([params[at], *others], before)
    assert [p._version for p in params] == versions


@pytest.mark.parametrize("size", [0, 16])
@pytest.mark.parametrize("role", ["weight", "gradient", "state"])
@pytest.mark.parametrize("at", [2, 3])
@pytest.mark.parametrize("name", ["native", "torch"])
def test_a_shrunken_storage_is_never_touched(name, at, role, size):
    optimizer = train(hybrid(ns_backend=name), [0])
    p = params_of(optimizer)[at]
    tensor = {"weight": p, "gradient": p.grad, "state": [*optimizer.state[p].values()][-1]}[role]
    storage = tensor.untyped_storage()
    whole = storage.nbytes()
    storage.resize_(size)
    try:
        with pytest.raises(ValueError, match="needs memory for"):
            optimizer.step()
    finally:
        storage.resize_(whole)  # pytest would print it otherwise


@pytest.mark.parametrize("alias", ["gradient", "state"])
def test_tensors_that_came_to_share_memory_are_refused(alias):
    optimizer = train(hybrid(), [0])
    wide, _, twin, *_ = params_of(optimizer)
    if alias == "gradient":
        twin.grad = wide.detach()
    else:
        optimizer.state[twin] = optimizer.state[wide]
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"'wide' shares memory with .*'twin'"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("other", [2, 3])
def test_half_parameters_that_came_to_share_memory_are_refused(other):
    optimizer = train(hybrid(torch.bfloat16, master_weights=True), [0])
    params = params_of(optimizer)
    params[other].data = params[0].data.flatten()[: params[other].numel()].view_as(params[other])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"'wide' shares memory with .*'(twin|table)'"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_a_first_step_that_is_refused_leaves_no_state(backend):
    optimizer = hybrid(ns_backend=backend)
    give_gradients(optimizer)
    optimizer.param_groups[1]["lr"] = -1.0
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"group 1: lr=-1\.0"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_the_native_back_end_is_refused_where_it_has_no_kernels():
    with torch.device("meta"):
        weight = parameter(4, 4)
        weight.grad = torch.zeros(4, 4)
    with pytest.raises(ValueError, match=r"parameter 0.*no kernels.*meta"):
        MuonAdamW([muon(weight)], ns_backend="native").step()


def test_an_optimizer_left_behind_on_the_meta_device_does_not_idle_in_silence():
    model = torch.nn.Linear(4, 4, device="meta")
    optimizer = MuonAdamW([muon(model.weight), adamw(model.bias)])
    model.to_empty(device="cpu")(torch.ones(4)).sum().backward()
    with pytest.raises(RuntimeError, match=r"meta device.*build the optimizer after"):
        optimizer.step()


@pytest.mark.parametrize("policy", ["skip", "ignore"])
@pytest.mark.parametrize("at", [2, 3])
def test_a_sparse_gradient_is_named_as_such(backend, at, policy):
    optimizer = hybrid(ns_backend=backend, on_nonfinite=policy)
    give_gradients(optimizer)
    p = params_of(optimizer)[at]
    p.grad = p.grad.to_sparse()
    with pytest.raises(RuntimeError, match=r"'(twin|table)' has a sparse gradient.*SparseAdam"):
        optimizer.step()
