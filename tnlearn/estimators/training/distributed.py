"""Training in several processes: those that torchrun started, or one that we start for each device."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import weakref
import zlib
from collections.abc import Generator
from contextlib import ExitStack
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tnlearn.estimators.training.devices import under_torchrun
from tnlearn.estimators.training.epoch import Job
from tnlearn.estimators.training.loop import Epoch, train
from tnlearn.runtime.router import forced_route

# Not multiprocessing's spawn, which would run the user's script again in every worker.
_WORKER = "import sys; from tnlearn.estimators.training.distributed import work; work(*sys.argv[1:])"

# Weak, so that destroy_process_group() ends a group's threads. One that outlives Python can abort the process.
_BESIDE: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def run(job: Job, devices: list[torch.device]) -> Generator[Epoch, None, None]:
    """The epochs of `job`, wherever they run. Closing the generator stops them."""
    if under_torchrun():
        _check_same(job, devices[0])
        return train(job, devices[0], _group(devices[0]))
    return train(job, devices[0]) if len(devices) == 1 else _spawn(job, devices)


def is_chief() -> bool:
    """Whether this process is the one that prints and draws."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def shared_seed(seed: int, device: torch.device) -> int:
    """The first process's seed. Under torchrun, this joins the group if the script has not."""
    if not under_torchrun():
        return seed
    if not dist.is_initialized():
        _join(device)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    seeds = torch.tensor([seed], device=device)
    dist.broadcast(seeds, 0, _group(device))
    return int(seeds)


def _group(device: torch.device) -> Any:
    """The script's process group, or one beside it if that cannot exchange tensors on `device`."""
    if f"{device.type}:" in dist.get_backend_config():
        return dist.group.WORLD
    key = weakref.ref(dist.group.WORLD), device.type
    if (group := _BESIDE.get(key)) is None:
        group = _BESIDE[key] = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    return group


def _join(device: torch.device, **rendezvous: Any) -> None:
    on_gpu = device.type == "cuda"
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None, **rendezvous)


def _check_same(job: Job, device: torch.device) -> None:
    # Each process computed its own scaling, so the data is compared to within rounding.
    checksum = zlib.crc32(repr((job.architecture, job.settings, job.loss, job.train.x.shape)).encode())
    rows = torch.linspace(0, 1, len(job.train.x), dtype=torch.float32)
    mine = [checksum, *(float((rows @ tensor.float()).abs().sum()) for tensor in job.train)]
    extremes = torch.tensor([mine, [-value for value in mine]], dtype=torch.float64, device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, _group(device))
    if extremes[0, 0] != -extremes[1, 0] or not torch.allclose(extremes[0], -extremes[1], 1e-3, 1e-3):
        raise ValueError(
            "under torchrun, every process must call fit with the same parameters and the whole data"
        )


def _spawn(job: Job, devices: list[torch.device]) -> Generator[Epoch, None, None]:
    threads = str(max(1, torch.get_num_threads() // len(devices)))
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    env = {**loopback, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": threads}
    env["TNLEARN_BACKEND"] = forced_route()
    with tempfile.TemporaryDirectory(prefix="tnlearn-") as folder, ExitStack() as cleanup:
        torch.save((job, devices), Path(folder, "job"))
        readers: list[Any] = []
        for rank in range(len(devices)):
            reader, writer = Pipe(duplex=False)
            readers.append(cleanup.enter_context(reader))
            with writer, Path(folder, f"log{rank}").open("wb") as log:
                # In a session of its own, a worker does not see Ctrl-C: this process decides what happens.
                worker = subprocess.Popen(
                    [sys.executable, "-c", _WORKER, folder, str(rank), str(writer.fileno())],
                    env=env,
                    pass_fds=[writer.fileno()],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            cleanup.enter_context(worker)
            cleanup.callback(worker.kill)
        while True:
            for ready in wait(readers):
                try:
                    epoch = pickle.loads(ready.recv_bytes())  # type: ignore[union-attr]
                except (EOFError, OSError):
                    rank = readers.index(ready)
                    log_text = Path(folder, f"log{rank}").read_text(errors="replace")[-4000:]
                    raise RuntimeError(
                        f"training process {rank}, on {devices[rank]}, died.\n{log_text}"
                    ) from None
                if epoch:
                    yield epoch
                    if epoch.memory:
                        return


def work(folder: str, rank: str, pipe: str) -> None:
    """A worker's whole life. It reports every epoch, so it ends within one if its parent is gone."""
    job, devices = torch.load(Path(folder, "job"), weights_only=False, mmap=True)  # our parent's own file
    device, parent = devices[int(rank)], Connection(int(pipe), readable=False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(Path(folder, "store")), len(devices))
    _join(device, store=store, rank=int(rank), world_size=len(devices))
    for epoch in train(job, device, dist.group.WORLD):
        parent.send_bytes(pickle.dumps(epoch._replace(best=epoch.best.cpu()) if rank == "0" else None))
    sys.stdin.read()  # a pipe that closes early means failure, so wait for the parent to end this process
