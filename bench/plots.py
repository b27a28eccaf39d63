"""The pictures of the docs, drawn from the published figures."""

import re
from collections import defaultdict

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from bench.figures import OURS

GPU, CPU = "NVIDIA", "2 threads"
BLUE, GREY, PALE, RED = "#1f62b0", "#7a7a7a", "#bdbdbd", "#c0392b"

# For each table of races, the baselines that compute the same function as we do.
RIVALS = {
    "TNLinear": ["eager", "torch.compile"],
    "Families in TNLinear": ["eager", "torch.compile", "inkan", "pykan"],
    "Native networks": ["eager"],
    "Convolutions": ["one for each term", "cat", "torch.compile"],
    "Recurrent layers (steps x batch x width)": ["step loop, input first", "step loop"],
    "Recurrent cells in a loop": ["eager"],
    "Transformer encoder layer": ["eager feed-forward", "the same, with our attention"],
    "Message passing": ["literal, on TNLinear", "literal, eager"],
}


def rows_of(figures, hardware, table, clock=None):
    """{case: {column: value}} on the first machine whose name has `hardware` in it."""
    found = [f for f in figures if hardware in f.hardware and f.table == table and clock in (None, f.clock)]
    rows = defaultdict(dict)
    for figure in found:
        if figure.hardware == found[0].hardware:
            rows[figure.case][figure.column] = float(figure.value)
    return rows


def _ratios(axes, ticks):
    axes.set(xscale="log", xticks=ticks)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def beside_nn_linear(figures):
    figure = Figure(figsize=(9, 2.3), layout="constrained")
    figure.suptitle("Time to train a 32 x 32 layer with x + x**2 + sin(x). Shorter is faster.")
    panels = [
        ("H200: a million rows, bfloat16, device time", GPU, "device time", "1048576x32x32 bfloat16"),
        ("Two CPU cores: 4,096 rows, float32", CPU, "as called", "4096x32x32 float32"),
    ]
    for axes, (title, hardware, clock, case) in zip(figure.subplots(1, 2), panels):
        row = {**rows_of(figures, hardware, "TNLinear", clock)[case], OURS: 1.0}
        names = {
            "nn.Linear(in, out)": "nn.Linear (x alone)",
            OURS: OURS,
            "torch.compile": "torch.compile",
            "eager": "eager torch",
        }
        times = [row[name] / row["nn.Linear(in, out)"] for name in names]
        axes.bar_label(
            axes.barh(list(names.values()), times, color=[PALE, BLUE, GREY, GREY]), fmt="%.1fx", padding=3
        )
        axes.set_title(title, fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.15 * max(times)), ylim=(3.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def beside_the_fastest_rival(figures):
    """One dot for each case of each race."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = [
        ("H200, device time", GPU, "device time"),
        ("H200, as called", GPU, "as called"),
        ("Two CPU cores", CPU, "as called"),
    ]
    for axes, (title, hardware, clock) in zip(
        figure.subplots(3, sharex=True, height_ratios=[4, 6, 8]), panels
    ):
        for table, rivals in RIVALS.items():
            rows = rows_of(figures, hardware, table, clock).values()
            ratios = [min(row[name] for name in rivals if name in row) for row in rows]
            label = re.sub(r" \(.*", "", table)
            if ratios:
                axes.scatter(
                    ratios, [label] * len(ratios), c=[BLUE if r >= 1 else RED for r in ratios], alpha=0.6
                )
        _ratios(axes, [0.25, 0.5, 1, 2, 4, 10, 30, 100])
        axes.set_title(title, fontsize=10, loc="left")
        axes.margins(y=0.15)
        axes.invert_yaxis()
    axes.set_xlabel("the time of the fastest other way to compute the same layer, over tnlearn's")
    return figure


def beside_catboost(figures):
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = [
        ("raw tables", "at most 3,000 rows"),
        ("UCI sets", "at most 3,000 rows"),
        ("long tables", "with all their rows"),
    ]
    for axes, (tables, length) in zip(figure.subplots(1, 3), panels):
        rows = rows_of(figures, "", f"Test error over that of CatBoost on the {tables}, {length}")
        names = [name.partition(";")[0] for name in rows]
        for kind, colour in [("LightGBM", PALE), ("auto with plain x", GREY), ("auto", BLUE)]:
            axes.plot(
                [row.get(kind, float("nan")) for row in rows.values()], names, "o", color=colour, label=kind
            )
        _ratios(axes, [0.5, 0.7, 1, 1.4, 2])
        axes.set(title=f"The {tables}", xlabel="test error over CatBoost's")
        axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def draw(figures, folder):
    for name, plot in [
        ("speed", beside_nn_linear),
        ("races", beside_the_fastest_rival),
        ("errors", beside_catboost),
    ]:
        plot(figures).savefig(folder / f"{name}.png", dpi=90)
