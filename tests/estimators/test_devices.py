"""Streaming, CUDA graphs, and several processes."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tnlearn
from tests.estimators.tables import classification, regression
from tnlearn import MLPClassifier, MLPRegressor
from tnlearn.estimators.training import batches, epoch, graphs, progress
from tnlearn.runtime.launcher import Launcher

X, Y = regression(rows=403)
NEURONS = ["x", "x + x**2 + sin(x)", ["x", "x + x**2", "x + tanh(5*x)"], "x + <w1,x>*<w2,x>"]
GPU = pytest.param(1, marks=pytest.mark.gpu)
TWO_GPUS = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


def assert_same_fit(model, expected, tolerance=1e-4):
    np.testing.assert_allclose(model.loss_curve_, expected.loss_curve_, rtol=tolerance)
    np.testing.assert_allclose(model.validation_loss_curve_, expected.validation_loss_curve_, rtol=tolerance)
    np.testing.assert_allclose(model.predict(X), expected.predict(X), atol=10 * tolerance * Y.std())


@pytest.mark.parametrize("neurons", NEURONS, ids=str)
@pytest.mark.parametrize("gpu", [None, GPU])
def test_streamed_rows_give_the_same_model(gpu, neurons, monkeypatch):
    expected = MLPRegressor(neurons, max_iter=2, batch_size=32, gpu=gpu).fit(X, Y)
    monkeypatch.setattr(batches, "room", lambda device: 0)
    monkeypatch.setattr(batches, "CHUNK", {"cpu": 3500, "cuda": 3500})
    assert_same_fit(MLPRegressor(neurons, max_iter=2, batch_size=32, gpu=gpu).fit(X, Y), expected)


class Tape(TorchDispatchMode):
    """What a CUDA graph is, on a CPU: the operations of one call, replayed on the same memory."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operation.tags, f"{operation} would wait for the device"
        assert torch.Tag.dynamic_output_shape not in operation.tags, f"{operation} would wait for the device"
        assert operation is not torch.ops.aten.lift_fresh.default, "a tensor would be copied from the host"
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, results in self.operations:
            found = operation(*args, **kwargs)
            for result, value in zip(*([r] if torch.is_tensor(r) else r for r in (results, found))):
                if result is not None:
                    result.detach().copy_(value)


class Taped(graphs.Graphed):
    def _capture(self):
        before = [tensor.clone() for tensor in self.state]
        with Tape() as tape:
            self.function(*self.inputs)
        for tensor, saved in zip(self.state, before):
            tensor.copy_(saved)
        return tape


@pytest.mark.parametrize("neurons", NEURONS[1:], ids=str)
@pytest.mark.parametrize("optimizer", ["adam", "adamw", "rmsprop", "sgd"])
def test_a_step_replays_without_the_host(neurons, optimizer, monkeypatch):
    params = {
        "max_iter": 3,
        "optimizer_name": optimizer,
        "scheduler": "cosine",
        "l1_reg": True,
        "l2_reg": True,
    }
    expected = MLPRegressor(neurons, **params).fit(X, Y)
    monkeypatch.setattr(epoch, "graphed", Taped)
    assert_same_fit(MLPRegressor(neurons, **params).fit(X, Y), expected, 1e-6)


@pytest.mark.parametrize("route", ["fused", "expand"])
@pytest.mark.parametrize("gpu", [None, GPU])
def test_training_runs_the_kernels(gpu, route, monkeypatch):
    if not gpu and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off")
    model = MLPRegressor("x + x**2", [8, 8], max_iter=1, batch_size=24)
    expected = MLPRegressor(**model.get_params()).fit(X[:60], Y[:60])
    launched, launch = [], Launcher.__call__
    monkeypatch.setattr(Launcher, "__call__", lambda *a: launched.append(a[0].kernel) or launch(*a))
    with tnlearn.backend(route):
        model.set_params(gpu=gpu).fit(X[:60], Y[:60])
    assert {"fused": "linear_grad_input", "expand": "expand_backward"}[route] in launched
    assert_same_fit(model, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("neurons", NEURONS, ids=str)
def test_a_gpu_trains_as_a_cpu_does(neurons, tmp_path):
    params = {"max_iter": 3, "scheduler": "cosine", "l2_reg": True}
    state = torch.cuda.get_rng_state()
    model = MLPRegressor(neurons, gpu=1, **params).fit(X, Y)
    assert_same_fit(model, MLPRegressor(neurons, **params).fit(X, Y), 1e-3)
    assert model.loss_curve_ == MLPRegressor(neurons, gpu=1, **params).fit(X, Y).loss_curve_
    assert torch.equal(torch.cuda.get_rng_state(), state)
    model.save(tmp_path / "m.pth")
    assert_same_fit(MLPRegressor().load(tmp_path / "m.pth"), model)


@pytest.mark.gpu
@pytest.mark.parametrize("neurons", NEURONS[1:], ids=str)
@pytest.mark.parametrize(
    "params",
    [
        {"mixed_precision": True},
        {"layers_list": [7], "loss_function": "bce"},
        {"valid_size": 0, "stabilize": False},
    ],
    ids=str,
)
def test_a_gpu_classifies(neurons, params):
    model = MLPClassifier(neurons, gpu=[0], max_iter=60, warm_start=True, **params)
    assert model.fit(*classification()).fit(*classification()).score(*classification(seed=1)) > 0.6


@pytest.mark.gpu
def test_a_gpu_names_the_term():
    with pytest.raises(ValueError, match=r"the term 'log\(x\)'"):
        MLPRegressor("x + log(x)", gpu=1).fit(X, Y)


@pytest.fixture
def workers(monkeypatch):
    """The processes that a fit starts."""
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    yield started
    assert len(started) == 2 and all(worker.returncode is not None for worker in started)


@pytest.mark.parametrize("gpu", [["cpu", "cpu"], pytest.param(2, marks=TWO_GPUS)], ids=str)
def test_two_processes_train_as_one(gpu, workers, tmp_path, monkeypatch):
    (folder := tmp_path / "é and a space").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    params, weights = {"max_iter": 3, "batch_size": 51, "l2_reg": True}, np.arange(403) % 5
    model = MLPRegressor(NEURONS[2], gpu=gpu, **params).fit(X, Y, weights)
    assert_same_fit(model, MLPRegressor(NEURONS[2], **params).fit(X, Y, weights), 1e-3)
    assert not torch.distributed.is_initialized()


def test_a_worker_that_dies_is_an_error(workers, monkeypatch):
    monkeypatch.setattr(progress.Progress, "update", lambda *args: workers[1].kill())
    with pytest.raises(RuntimeError, match=r"training process \d, on cpu, died"):
        MLPRegressor(gpu=["cpu", "cpu"], max_iter=10**6).fit(X, Y)


SCRIPT = """
import glob, json, os, sys, torch
from tests.estimators.tables import regression
from tnlearn import MLPRegressor

rank, (X, y), gpu = int(os.environ["RANK"]), regression(rows=403), json.loads(sys.argv[1])
if gpu is None:
    torch.distributed.init_process_group("cuda:gloo")  # like NCCL, it takes no tensors on a CPU
model = MLPRegressor("x + x**2", max_iter=3, interval=3, random_state=1 + rank, gpu=gpu).fit(X, y)
model.save(f"{rank}.pth")
try:
    model.fit(X[rank::2], y[rank::2])
except ValueError as error:
    sys.stdout.write(f"{error}\\n")
if gpu is None:
    def gloo_threads():
        return [name for path in glob.glob("/proc/self/task/*/comm") if "gloo" in (name := open(path).read())]

    assert gloo_threads() or sys.platform != "linux"
    torch.distributed.destroy_process_group()
    assert not gloo_threads(), gloo_threads()  # one that is still at work when Python ends aborts the process
"""


@pytest.mark.parametrize(("gpu", "processes"), [(None, 2), pytest.param(1, 1, marks=pytest.mark.gpu)])
def test_a_script_under_torchrun(gpu, processes, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    env = {**os.environ, **loopback, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    run = subprocess.run(
        [*command, "script.py", json.dumps(gpu)],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("epoch 3/3") == (1 if processes == 2 else 2)
    assert run.stdout.count("the same parameters and the whole data") == 2 * (processes == 2)
    expected = MLPRegressor("x + x**2", max_iter=3).fit(X, Y)
    for rank in range(processes):
        assert_same_fit(MLPRegressor().load(tmp_path / f"{rank}.pth"), expected, 1e-3)
