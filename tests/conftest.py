import contextlib
import importlib
import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from benchmarks.simulated_device import SimulatedCuda
from hypothesis import HealthCheck, settings
from torch.overrides import TorchFunctionMode

from muon_adamw import _core
from muon_adamw.backends import programs
from muon_adamw.step import Pipeline

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

DEVICES = ["cpu"]
if accelerator := torch.accelerator.current_accelerator(check_available=True):
    DEVICES.append(accelerator.type)

# Tests that take the `device` fixture, and that the simulated device cannot run.
NOT_SIMULATED = {
    # They take too long.
    "test_memory_layout_never_matters",
    "test_an_idle_expert_comes_to_rest_and_wakes_with_a_bounded_step",
    "test_the_largest_accepted_gradient_never_overflows_the_state",
    "test_half_parameters_train_as_float32_ones_would",
    # They need the CUDA driver, the compiler or sparse tensors.
    "test_an_overflow_on_one_side_under_grad_scaler_skips_both",
    "test_a_copy_takes_the_same_steps_on_its_own_weights",
    "test_closure_and_hooks_run_once_in_order",
    "test_autograd_notices_that_weights_changed",
    "test_inductor_rounds_where_eager_mode_rounds",
    "test_padding_keeps_one_compiled_shape_and_gets_no_state",
    "test_a_sparse_gradient_is_named_as_such",
    "test_a_damaged_tensor_stops_the_step_before_any_change",
}
SIMULATED_CASES_OF_A_TEST = 3


def pytest_addoption(parser):
    text = f"run every case of a test on the simulated device, not {SIMULATED_CASES_OF_A_TEST}"
    parser.addoption("--all-simulated", action="store_true", help=text)


def pytest_collection_modifyitems(config, items):
    cases, dropped = defaultdict(list), set()
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("device", "cpu") != "cpu" and params.get("backend") == "torch":
            dropped.add(item)  # It repeats the device's default back end.
        elif params.get("device") == "simulated":
            cases[item.path, item.originalname].append(item)
    for (_, name), each in cases.items():
        count = len(each) if config.getoption("all_simulated") else SIMULATED_CASES_OF_A_TEST
        kept = random.Random(name).sample(each, min(count, len(each)) * (name not in NOT_SIMULATED))
        dropped.update(set(each).difference(kept))
    items[:] = [item for item in items if item not in dropped]


def pytest_report_header():
    sets = ", ".join(_core.Cpu.instruction_sets())
    return f"devices: {', '.join(DEVICES)}; instruction sets: {sets}"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def gpu():
    """A simulated CUDA device. Tensors are on it only if the test puts them there."""
    if not SimulatedCuda.is_available():
        pytest.skip("the simulated device needs a CUDA build of PyTorch, and no GPU")
    with SimulatedCuda() as simulated:
        yield simulated


@pytest.fixture(params=DEVICES + ["simulated"] * SimulatedCuda.is_available())
def device(request, monkeypatch):
    """Runs the test with each present device as the default one, and with the simulated one."""
    device = torch.device("cuda:0" if request.param == "simulated" else request.param)
    if request.param == "simulated":
        allow_one_wait_in_a_step(request.getfixturevalue("gpu"), monkeypatch)
    with device if request.param != "cpu" else contextlib.nullcontext():
        yield device


def allow_one_wait_in_a_step(gpu, monkeypatch):
    step = Pipeline.step

    def counted(*arguments):
        with gpu.counting() as counts:
            result = step(*arguments)
        assert len(counts.waits) <= 1
        return result

    monkeypatch.setattr(Pipeline, "step", counted)


@pytest.fixture(params=["auto", "torch"])
def backend(request, device):
    """The default back end of each device, and the PyTorch one."""
    return request.param


@pytest.fixture
def threads():
    """Sets PyTorch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports an example by its name."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


@pytest.fixture
def lone_rank(monkeypatch):
    """A process group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


class Float32Sums(TorchFunctionMode):
    """Makes float16 products as tensor cores do, and like AMD's MI200 takes subnormals for zero.

    Most CPUs take 100 times as long for real ones.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        is_product = name in ("bmm", "baddbmm", "baddbmm_", "matmul", "__matmul__")
        if is_product and args[0].dtype == torch.float16:
            *addend, left, right = (arg.float() for arg in args)
            operands = (each.masked_fill_(each.abs() < 2.0**-14, 0) for each in (left, right))
            result = function(*addend, *operands, **kwargs or {})
            return args[0].copy_(result) if name.endswith("m_") else result.half()
        return function(*args, **kwargs or {})


class Route(NamedTuple):
    backend: str
    device: str


FAST_SETS = [name for name in _core.Cpu.instruction_sets() if name != "portable"]


@pytest.fixture(params=[*FAST_SETS, *(f"torch-{name}" for name in DEVICES), "gpu-recipe-on-cpu"])
def route(request, monkeypatch):
    """Every arithmetic that this machine can run."""
    if request.param in FAST_SETS:
        monkeypatch.setenv("MUON_ADAMW_ISA", request.param)
        yield Route("native", "cpu")
    elif request.param.startswith("torch-"):
        yield Route("torch", request.param.removeprefix("torch-"))
    else:
        monkeypatch.setattr(programs, "FAST_FLOAT16_DEVICES", {"cpu"})
        with Float32Sums():
            yield Route("torch", "cpu")
