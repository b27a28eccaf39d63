"""The measured figures as a flat table, one figure in a row: from the benchmarks' JSON, and in a CSV file."""

import csv
import statistics
from pathlib import Path
from typing import NamedTuple

PUBLISHED = Path(__file__).parent.parent / "docs" / "benchmarks.csv"
OURS = "tnlearn"
CLOCKS = {"times": "as called", "alone": "autograd in the calling thread", "replays": "device time"}


class Figure(NamedTuple):
    """In a race, our time has the unit "s", and each baseline's time over ours has the unit "x"."""

    hardware: str
    software: str
    commit: str
    table: str
    case: str
    column: str
    clock: str
    value: str
    unit: str


def _of_race(race, hardware):
    for key, clock in CLOCKS.items():
        if times := race.get(key):
            middle = statistics.median(times[OURS])
            yield OURS, clock, middle, "s"
            yield "spread", clock, 100 * statistics.median(abs(t - middle) for t in times[OURS]) / middle, "%"
            for name in [
                name for name in times if name != OURS
            ]:  # neighbours in time share the machine's state
                yield name, clock, statistics.median(a / b for a, b in zip(times[name], times[OURS])), "x"
    for name, peak in race["peaks"].items():
        if peak:
            yield f"peak of {name}", "", peak / 1e6, "MB"
    rate = hardware["flops"].get(race["dtype"], hardware["flops"]["float32"])
    floors = {"memory": race["traffic"] / hardware["bandwidth"], "FLOP": race["flops"] / rate}
    if any(floors.values()):
        limit = max(floors, key=floors.get)
        yield f"of the {limit} limit", "", 100 * floors[limit] / middle, "%"


def of_run(run):
    """The figures in what pytest-benchmark wrote."""
    hardware, cells = run["hardware"], []
    cells.append(("The machine", "measured limits", "bandwidth", "", hardware["bandwidth"] / 1e9, "GB/s"))
    cells += [
        ("The machine", "measured limits", name, "", rate / 1e12, "TFLOP/s")
        for name, rate in hardware["flops"].items()
    ]
    for result in (benchmark["extra_info"] for benchmark in run["benchmarks"]):
        if "times" in result:
            cells += [(result["table"], result["case"], *cell) for cell in _of_race(result, hardware)]
        for case, row in result.get("rows", {}).items():
            cells += [(result["table"], case, column, "", value, "") for column, value in row.items()]
    source = (hardware["name"], hardware["software"], run["commit_info"].get("id", "")[:7])
    return [
        Figure(*source, *place, f"{value:.4g}" if isinstance(value, float) else str(value), unit)
        for *place, value, unit in cells
    ]


def merged(old, new):
    """All figures. Where a case was measured again on the same hardware, the new ones replace the old."""
    again = {(figure.hardware, figure.table, figure.case) for figure in new}
    kept = [figure for figure in old if (figure.hardware, figure.table, figure.case) not in again]
    return sorted([*kept, *new], key=lambda figure: (figure.hardware, figure.table))


def read(path=PUBLISHED):
    with open(path, newline="", encoding="utf-8") as file:
        return [Figure(**row) for row in csv.DictReader(file)]


def write(figures, path=PUBLISHED):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([Figure._fields, *figures])
