"""What a step costs one rank of many, on a simulated device beside fake ranks."""

import pytest
from benchmarks.rank_counts import count_step
from benchmarks.simulated_device import SimulatedCuda

from muon_adamw.tools.benchmark import workloads

pytestmark = pytest.mark.skipif(not SimulatedCuda.is_available(), reason="needs a CUDA build")

LIMIT = 1 << 20
MODELS = {
    "dense": 4 * workloads.llama_layer(64, 16, 256),
    "experts": [workloads.stack(128, 48, 64), workloads.stack(128, 64, 24)],
}


@pytest.mark.parametrize("ranks", [8, 64, 256])
@pytest.mark.parametrize(
    ("model", "layout"), [("dense", "DDP"), ("dense", "FSDP2"), ("experts", "DDP")]
)
def test_buffers_stay_within_the_limit_and_the_host_waits_once(model, layout, ranks):
    options = {"lr_scale": "graft_adamw", "track_updates": True} if ranks == 64 else {}
    counts = count_step(MODELS[model], ranks, layout, ns_batch_max_bytes=LIMIT, **options)
    assert 0 < counts.buffer_bytes <= LIMIT
    assert counts.waits == 1
