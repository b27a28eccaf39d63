"""How everything is measured: interleaved timing, agreement, peak memory, and the machine's own limits."""

import functools
import importlib.metadata
import itertools
import json
import os
import subprocess
import sys
import time

import cpuinfo
import torch

SAMPLE = (
    0.008 if torch.cuda.is_available() else 0.03
)  # seconds; a quicker contender is called in a loop for this long


def seconds(function, device, calls=1):
    """Wall time for each call, host overhead included."""
    synchronize = torch.cuda.synchronize if device != "cpu" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    synchronize()
    return (time.perf_counter() - start) / calls


def peak_bytes(function, device):
    """The most tensor memory that one call holds, beyond what was there before."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"
    )
    return max(itertools.accumulate((size for _, size in events), initial=0))


class Race:
    """Times `contenders` in turn, round after round, so that a drift in the machine touches all alike.

    Args:
        agree: baselines that compute what "tnlearn" does. Each returns tensors, which must match within
            `tolerance`, relative to their norm.
        flops, traffic: the arithmetic and the bytes that the job needs at the least.
        dtype: what `flops` are done in, which picks the machine's limit to compare with.
        memory: whether to measure each contender's peak.
        rest: whether each turn waits until the threads of the one before are idle. Those of OpenBLAS keep spinning
            for a tenth of a second, on cores that the next contender needs.
        graphs: on a GPU, also time replays of each contender's CUDA graph, which leave out the host; and calls with
            autograd kept in the calling thread, which leave out the hand-over to its own.
    """

    def __init__(
        self,
        contenders,
        device,
        agree=(),
        tolerance=1e-4,
        flops=0,
        traffic=0,
        dtype="",
        memory=True,
        rest=False,
        graphs=False,
    ):
        self.device, self.rest = device, rest
        self.work = {"flops": flops, "traffic": traffic, "dtype": str(dtype).removeprefix("torch.")}
        outputs = {name: function() for name, function in contenders.items()}  # also the warm-up
        for name in agree:
            for ours, theirs in zip(outputs["tnlearn"], outputs[name], strict=True):
                error = (ours.double() - theirs.double()).norm() / theirs.double().norm()
                assert error <= tolerance, f"{name} differs by {error:.2g}"
        del outputs
        self.peaks = {name: peak_bytes(function, device) for name, function in contenders.items() if memory}
        self.timed = {("times", name): function for name, function in contenders.items()}
        if graphs and device != "cpu":
            self.timed |= {
                ("replays", name): captured(function).replay for name, function in contenders.items()
            }
            self.timed |= {("alone", name): _in_one_thread(function) for name, function in contenders.items()}
        self.calls = {
            key: max(1, round(SAMPLE / seconds(function, device))) for key, function in self.timed.items()
        }
        self.found = {"times": {}, "replays": {}, "alone": {}}

    def round(self):
        for (kind, name), function in self.timed.items():
            if self.rest:
                time.sleep(0.3)
            self.found[kind].setdefault(name, []).append(
                seconds(function, self.device, self.calls[kind, name])
            )

    def results(self):
        return {**self.found, "peaks": self.peaks, **self.work}


def _in_one_thread(function):
    def call():
        with torch.autograd.set_multithreading_enabled(False):
            function()

    return call


def captured(function, calls=1):
    """A CUDA graph of `function`."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
        graph.capture_begin()
        try:
            for _ in range(calls):
                function()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph


_side_stream = functools.cache(torch.cuda.Stream)


def training_step(forward, inputs, parameters):
    """A contender: forward and backward. It returns the output and the gradients of `inputs`."""
    wanted = [*inputs, *parameters]
    grad = []

    def step():
        output = forward(*inputs)
        if not grad:
            generator = torch.Generator(output.device).manual_seed(0)
            grad.append(torch.randn(output.shape, generator=generator, device=output.device))
            grad[0] = torch.empty_like(output).copy_(grad[0])
        return output.detach(), *torch.autograd.grad(output, wanted, grad[0])[: len(inputs)]

    return step


def in_child(script, path=None, **settings):
    """Run `script` in a new Python with `path` first on its import path. Its last line of output is JSON."""
    environment = {**os.environ, **settings, **({"PYTHONPATH": os.path.abspath(path)} if path else {})}
    command = [sys.executable, *(["-P"] if path else []), "-c", script]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]
    return json.loads(child.stdout.splitlines()[-1])


def hardware(device):
    """The machine, with its measured copy bandwidth and matrix rates."""

    def best(function, calls):
        return min(seconds(function, device, calls) for _ in range(12))

    on_cpu = device == "cpu"
    source = torch.randn(1 << (25 if on_cpu else 28), device=device)
    target, calls = torch.empty_like(source), 1 if on_cpu else 5
    rates = {}
    for name in ("float32", "float64") if on_cpu else ("bfloat16", "float16", "float32", "float64"):
        a = torch.randn((1024, 1024) if on_cpu else (4096, 4096), device=device).to(getattr(torch, name))
        rates[name] = 2 * len(a) ** 3 / best(lambda a=a: a @ a, calls)
    threads = torch.get_num_threads()
    cpu = f"{cpuinfo.get_cpu_info()['brand_raw']}, {threads} thread{'s' * (threads > 1)}"
    return {
        "name": cpu if on_cpu else torch.cuda.get_device_name(device),
        "software": ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton")),
        "bandwidth": 2 * source.nbytes / best(lambda: target.copy_(source), calls),
        "flops": rates,
    }
