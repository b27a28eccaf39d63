"""In this folder "auto" takes the native route, as it does for users."""

import gc
import os
from unittest import mock

import pytest
import torch

from tnlearn.ops import expand
from tnlearn.ops.conv.op import CONV
from tnlearn.ops.linear.op import LINEAR
from tnlearn.ops.network import op
from tnlearn.ops.recurrent import op as recurrent
from tnlearn.runtime.native import library, tuning


@pytest.fixture(autouse=True)
def _automatic(monkeypatch):
    def forget_plans():
        op._plans.clear()
        expand._on_cpu.cache_clear()
        CONV.plans.cache_clear()
        LINEAR.plans.cache_clear()
        recurrent._native_plans.clear()
        recurrent.plan_for.cache_clear()
        recurrent.takes_native.cache_clear()

    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("'auto' takes the native route only with AVX2")
    forget_plans()
    monkeypatch.setattr(tuning, "AUTOMATIC", True)
    monkeypatch.setenv("TNLEARN_NATIVE", "1")
    yield
    forget_plans()


def _compile_here(sources):
    with mock.patch.dict(os.environ, library._NUMBA_SETTINGS):
        from tnlearn.runtime.native.build import machine_code

        gc.disable()
        try:
            return {source: machine_code(source) for source in sources}
        finally:
            gc.enable()


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    """A new process for each source would add most of a second to each. test_library.py does start one."""
    monkeypatch.setattr(library, "_compile", _compile_here)


@pytest.fixture
def threads():
    """`torch.set_num_threads`, for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
