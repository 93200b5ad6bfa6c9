"""A plugin that hides imported libraries from the garbage collector.

They hold about a million objects. Each `AutoMuonAdamW` collects garbage, which would take half a
second. So a test must make its models itself, or in a fixture, for that class to find them.
"""

import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _freeze_heap():
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton's bindings would report leaks at exit.
