"""Where a contender's time goes: torch's operations on a CPU, and kernels on a GPU."""

import re
from collections import Counter

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.measure import SAMPLE, seconds

SHOWN = 6


def shares(function, device):
    """A row of the report: the time of one call, and its largest parts."""
    function()
    calls = max(1, min(20, round(SAMPLE / seconds(function, device))))
    wall = min(seconds(function, device, calls) for _ in range(3))
    on_cpu = device == "cpu"
    with profile(activities=[ProfilerActivity.CPU if on_cpu else ProfilerActivity.CUDA]) as found:
        seconds(function, device, calls)
    parts, count = Counter(), 0
    for event in found.key_averages():
        if on_cpu or event.device_type == DeviceType.CUDA:
            parts[_short(event.key)] += event.self_cpu_time_total if on_cpu else event.self_device_time_total
            count += event.count
    largest = ", ".join(f"{name} {time / parts.total():.0%}" for name, time in parts.most_common(SHOWN))
    row = {"µs": round(wall * 1e6), "operations" if on_cpu else "kernels": round(count / calls)}
    if not on_cpu:
        row["µs in kernels"] = round(parts.total() / calls)
    return {**row, "largest parts": largest}


def _short(name):
    """An operation's or a kernel's name, without its namespace and template arguments."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].split("::")[-1][:40]
