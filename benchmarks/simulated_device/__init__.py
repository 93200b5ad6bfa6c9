"""A CUDA device without a GPU, for tests and counts. It needs a CUDA build of PyTorch.

with SimulatedCuda() as gpu:
    model.cuda()
    ...
    with gpu.counting() as counts:
        optimizer.step()
counts.launches, counts.bytes_outside_products, counts.waits
"""

from .counts import Counts
from .device import Graph, HostWaitError, SimulatedCuda

__all__ = ["Counts", "Graph", "HostWaitError", "SimulatedCuda"]
