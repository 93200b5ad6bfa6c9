import contextlib
import importlib
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.overrides import TorchFunctionMode

from muon_adamw import _core
from muon_adamw.backends import programs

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


def pytest_report_header():
    sets = ", ".join(_core.Cpu.instruction_sets())
    return f"devices: {', '.join(DEVICES)}; instruction sets: {sets}"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs the test with each present device as the default one."""
    with torch.device(request.param) if request.param != "cpu" else contextlib.nullcontext():
        yield torch.device(request.param)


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
    """Makes float16 products as tensor cores do. Most CPUs take 100 times as long for real ones."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function.__name__ in ("bmm", "baddbmm", "matmul", "__matmul__")
        if is_product and args[0].dtype == torch.float16:
            return function(*(arg.float() for arg in args), **kwargs or {}).half()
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
