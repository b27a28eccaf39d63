"""Compiling a first call's kernels side by side leaves the process as it was."""

import threading
import warnings
from concurrent.futures import thread

import torch

from tnlearn.runtime.ahead import compile_ahead
from tnlearn.runtime.kernels import Kernels


def compile_in_threads(**compiles):
    class StandIn(Kernels):
        def prepare(self, launch, device):
            return compiles[launch.kernel]

    compile_ahead(torch.device("cpu"), lambda: [StandIn().launch(name, (1,)) for name in compiles])


def test_compiles_that_overlap_leave_the_filters_of_warnings_alone():
    """Triton 3.6 changes the filters as these do."""
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def first():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            first_is_in.set()
            second_is_in.wait(60)
        first_is_out.set()

    def second():
        first_is_in.wait(60)
        with warnings.catch_warnings():
            second_is_in.set()
            first_is_out.wait(60)

    before = list(warnings.filters)
    compile_in_threads(first=first, second=second)
    assert first_is_out.is_set() and warnings.filters == before


def test_a_thread_that_outlives_the_main_one_leaves_its_compiles_to_the_launch(monkeypatch):
    monkeypatch.setattr(thread, "_shutdown", True)  # as Python does when the main thread ends
    compiled = threading.Event()
    compile_in_threads(only=compiled.set)
    assert not compiled.is_set()
