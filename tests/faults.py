"""Injects a fault at each stage of the step pipeline."""

from contextlib import contextmanager
from unittest import mock

from muon_adamw.step import nonfinite, pipeline

STAGES = {
    "resolve": (pipeline, "resolve"),
    "validate": (pipeline.Pipeline, "_validate"),
    "reserve": (pipeline.Pipeline, "_reserve"),
    "scan": (nonfinite, "Scan"),
}


@contextmanager
def fault_at(stage, fault):
    """Calls `fault` once the stage has done its own work."""
    holder, name = STAGES[stage]
    original = getattr(holder, name)

    def faulty(*arguments):
        result = original(*arguments)
        fault()
        return result

    with mock.patch.object(holder, name, faulty):
        yield
