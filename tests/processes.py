"""Runs a test's function on several real processes, joined by gloo on the loopback interface."""

import os
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def run_on_ranks(function, *args, world_size=2, timeout=300):
    """Call ``function(*args)`` on every rank and return the results in rank order.

    ``function`` must be defined at the top level of a module, and finds its rank with
    ``torch.distributed.get_rank()``. An exception on any rank is raised here with its traceback.
    Starting a process takes seconds, so run many scenarios in one call and share the results
    through a module-scoped fixture.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = mp.spawn(
            _run_rank, (world_size, folder, timeout, function, args), world_size, join=False
        )
        deadline = time.monotonic() + timeout
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{function.__name__} still ran after {timeout} s")
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(world_size)]


def _run_rank(rank, world_size, folder, timeout, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(folder / "store"), world_size),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=timeout),
    )
    torch.save(function(*args), folder / f"{rank}.pt")
    # No rank may close its connections while another still reads from them.
    dist.barrier()
    dist.destroy_process_group()
