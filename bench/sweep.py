"""What the tuning scripts share: compile many variants on all cores, then time each on the GPU alone."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from bench.measure import captured

NEEDS = {"grad_input": (True, False, False), "grad_weight": (False, True, True), "both": (True, True, True)}


def gpu_microseconds(function, calls=4):
    """Device time for each call, from replays of a CUDA graph, so without the host's overhead."""
    graph, start, end = captured(function, calls), torch.cuda.Event(True), torch.cuda.Event(True)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / calls


def _warm(prepare, job):
    try:
        prepare(*job)()
    except Exception as error:  # a variant that does not fit on the chip is a result of the sweep
        return f"{type(error).__name__}: {str(error)[-200:]}"


def sweep(prepare, jobs):
    """Yield (job, microseconds or an error) for each job. `prepare(*job)` returns the function to time."""
    with ProcessPoolExecutor(os.cpu_count() - 2, multiprocessing.get_context("spawn")) as pool:
        errors = list(pool.map(_warm, [prepare] * len(jobs), jobs))
    for job, error in zip(jobs, errors):
        yield job, error or gpu_microseconds(prepare(*job))


def show(prepare, jobs):
    """Print a line for each job, whose first item is a tuple that describes the layer."""
    for (layer, *variant), result in sweep(prepare, list(jobs)):
        print(*layer, *variant, f"{result:.1f}" if isinstance(result, float) else repr(result), sep="\t")
