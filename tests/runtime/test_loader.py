"""How long generated modules live, and forks while one is being made."""

import gc
import linecache
import multiprocessing
import sys
import threading
import time
import weakref

import pytest

import tnlearn
from tnlearn.locks import compiled_once
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.loader import load


def generated():
    return [name for name in (*sys.modules, *linecache.cache) if "tnlearn_generated" in name]


def test_a_module_stays_loaded_while_it_is_kept_and_no_longer():
    kept = load("def f():\n    return 'kept'\n")
    before = len(generated())
    for n in range(200):
        assert load(f"n = {n}").n == n
    assert len(generated()) <= before + 2
    assert load("def f():\n    return 'kept'\n") is kept and sys.modules[kept.f.__module__].f is kept.f


def test_triton_does_not_keep_a_kernel_for_good(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    kernels = Kernels()
    kernels.source = "import triton\n\n@triton.jit\ndef nothing(x):\n    pass\n"
    kernel = weakref.ref(kernels.triton.nothing)
    del kernels
    load("another = 1")
    gc.collect()
    assert kernel() is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
def test_a_child_forked_while_another_thread_compiles_can_compile():
    started = threading.Event()

    class Slow:
        @compiled_once
        def source(self):
            started.set()
            time.sleep(0.2)
            return tnlearn.compile("x + sin(7*x)").source

    thread = threading.Thread(target=lambda: Slow().source)
    thread.start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: Slow().source)
    child.start()
    child.join(60)
    thread.join()
    child.kill()
    assert child.exitcode == 0
