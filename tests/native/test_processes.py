"""Threads, forks, interrupts and later processes."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tnlearn
from tests import test_docs
from tests.modules.contract import EXPRESSION
from tests.native.test_networks import results
from tests.support import assert_near
from tnlearn import TNMLP
from tnlearn.runtime.native import passes
from tnlearn.runtime.native import threads as native_threads


def test_it_follows_torchs_threads_and_repeats_bit_for_bit(threads, monkeypatch):
    model, x, asked, run = TNMLP((9, 30, 2), "relu", EXPRESSION), torch.randn(5000, 9), [], native_threads.run
    monkeypatch.setattr(
        native_threads, "run", lambda entry, job, count: asked.append(count) or run(entry, job, count)
    )
    threads(1)
    alone = results(model, x)
    threads(3)
    first, second = results(model, x), results(model, x)
    assert asked == [1, 1, 3, 3, 3, 3] and all(map(torch.equal, first, second))
    assert torch.equal(first[0], alone[0]) and torch.equal(model(x[777]), alone[0][777])
    for ours, theirs in zip(first, alone):
        assert_near(ours, theirs, 1e-5)


@pytest.mark.parametrize("rows", [130, 404])
def test_threads_that_share_a_tile_or_get_no_rows(rows, threads, monkeypatch):
    """Of 404 rows, the second call has 20, which are too few for three threads."""
    model, x = TNMLP((9, 30, 2), "relu", EXPRESSION), torch.randn(rows, 9)
    with tnlearn.backend("torch"):
        want = results(model, x)
    threads(3)
    monkeypatch.setattr(passes, "_PART", 1)
    monkeypatch.setattr(passes, "_CALL", 1)
    for ours, theirs in zip(results(model, x), want, strict=True):
        assert_near(ours, theirs, 1e-5)


def test_calls_from_several_threads():
    model, inputs = TNMLP((9, 30, 2), "relu", EXPRESSION), torch.randn(16, 200, 9)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: results(model, x), inputs))
    assert all(all(map(torch.equal, got, results(model, x))) for got, x in zip(together, inputs))


def test_a_long_call_is_cut_into_pieces_so_that_ctrl_c_stops_it(monkeypatch, threads):
    threads(1)
    model, x, calls, run = TNMLP((9, 30, 2), "relu", EXPRESSION), torch.randn(2001, 9), [], native_threads.run
    want = results(model, x[1:])
    monkeypatch.setattr(passes, "_CALL", 1)
    for ours, theirs in zip(results(model, x[1:].view(2, 1000, 9)), want):
        assert_near(ours.view_as(theirs), theirs, 1e-5)

    def interrupted(*job):
        calls.append(run(*job))
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    monkeypatch.setattr(native_threads, "run", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    with pytest.raises(KeyboardInterrupt):
        model(x)
    signal.signal(signal.SIGINT, before)
    assert len(calls) == 1


def test_a_later_process_needs_no_numba_and_survives_a_fork():
    TNMLP((9, 30, 2), "relu", EXPRESSION)(torch.randn(3, 9))  # fills the cache
    script = f"""
import os, signal, subprocess, sys, torch, tnlearn
subprocess.Popen = None
torch.set_num_threads(2)
model, x = tnlearn.TNMLP((9, 30, 2), "relu", {EXPRESSION!r}), torch.randn(40000, 9)
y = model(x)
assert y.grad_fn.name() == "TNNetworkBackward" and "numba" not in sys.modules
if not os.fork():
    signal.alarm(100)
    os._exit(not torch.equal(model(x), y))
assert os.wait()[1] == 0 and torch.equal(model(x), y)
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert child.returncode == 0, child.stderr[-3000:]


@pytest.mark.parametrize("page", ["docs/cpu.md", "README.md"])
def test_the_docs_examples_as_users_run_them(page, tmp_path, monkeypatch):
    test_docs.test_examples(test_docs.ROOT / page, tmp_path, monkeypatch)
