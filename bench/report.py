"""From the benchmarks' JSON to Markdown tables and plots: python -m bench.report FILE.json... [--plots DIR]"""

import argparse
import json
import re
import statistics
from pathlib import Path

OURS = "tnlearn"
KINDS = ("times", "alone", "replays")  # as called; with autograd in the calling thread; as a CUDA graph


def duration(seconds):
    scale, unit = next(
        pair for pair in [(1, "s"), (1e-3, "ms"), (1e-6, "µs")] if seconds >= pair[0] or pair[1] == "µs"
    )
    return f"{seconds / scale:.{3 if seconds / scale < 999.5 else 4}g} {unit}"


def markdown(rows):
    """A table from {case: {column: value}}."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    columns.sort(key=lambda column: column in ("peak MB", "of the limit"))

    def line(cells):
        texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "| " + " | ".join(text.replace("*", r"\*").replace("|", r"\|") for text in texts) + " |"

    body = [line([case, *(row.get(column, "") for column in columns)]) for case, row in rows.items()]
    return "\n".join([line(["", *columns]), "|" + "---|" * (len(columns) + 1), *body])


def ratios(times):
    """Each baseline's time over ours: the median, over rounds, of neighbours in time."""
    return {
        name: statistics.median(a / b for a, b in zip(times[name], times[OURS]))
        for name in times
        if name != OURS
    }


def cells(times):
    middle = statistics.median(times[OURS])
    spread = statistics.median(abs(time - middle) for time in times[OURS]) / middle
    return {
        OURS: f"{duration(middle)} ±{spread:.0%}",
        **{name: f"{r:.2f}x" for name, r in ratios(times).items()},
    }


def race_row(race, hardware):
    kinds = [race[kind] for kind in KINDS if race.get(kind)]
    row = {name: " · ".join(cells(times)[name] for times in kinds) for name in race["times"]}
    middle = statistics.median(kinds[-1][OURS])
    if any(race["peaks"].values()):
        row["peak MB"] = " / ".join(
            f"{peak / 1e6:.{0 if peak > 1e7 else 1}f}" for peak in race["peaks"].values()
        )
    floors = {"memory": race["traffic"] / hardware["bandwidth"]}
    if race["flops"]:
        floors["FLOP"] = race["flops"] / hardware["flops"].get(race["dtype"], hardware["flops"]["float32"])
    if any(floors.values()):
        limit = max(floors, key=floors.get)
        row["of the limit"] = f"{floors[limit] / middle:.0%} ({limit})"
    return row


def plot(title, races, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.5 + 0.3 * len(races)), layout="constrained")
    axes, found = figure.subplots(), {race["case"]: ratios(race["times"]) for race in races}
    for name in dict.fromkeys(name for row in found.values() for name in row):
        axes.plot([row.get(name, float("nan")) for row in found.values()], list(found), "o", label=name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        title=title, xscale="log", xlabel="baseline's time / tnlearn's time (right of the line, tnlearn wins)"
    )
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


def report(runs, plots=None):
    """One section for each machine. Where runs repeat a case, the later one stands."""
    machines = {}
    for run in runs:
        _, tables = machines.setdefault(run["hardware"]["name"], (run["hardware"], {}))
        for result in (benchmark["extra_info"] for benchmark in run["benchmarks"]):
            if "table" in result:
                tables.setdefault(result["table"], {}).update(
                    result.get("rows") or {result.get("case"): result}
                )
    parts = []
    for name, (hardware, tables) in machines.items():
        rates = ", ".join(f"{rate / 1e12:.3g} in {dtype}" for dtype, rate in hardware["flops"].items())
        parts.append(f"## {name}")
        parts.append(
            f"{hardware['software']}. Measured limits: {hardware['bandwidth'] / 1e9:.0f} GB/s; TFLOP/s {rates}."
        )
        for title, cases in tables.items():
            races = [row for row in cases.values() if "times" in row]
            rows = {case: race_row(row, hardware) if "times" in row else row for case, row in cases.items()}
            parts += [f"### {title}", markdown(rows)]
            if plots and races:
                file = re.sub(r"\W+", "-", f"{name} {title}").lower() + ".png"
                plot(title, races, plots / file)
                parts.append(f"![{title}]({file})")
    return "\n\n".join(parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--plots", type=Path, help="the folder to draw into")
    args = parser.parse_args()
    print(report([json.loads(file.read_text()) for file in args.files], args.plots))
