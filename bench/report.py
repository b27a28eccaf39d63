"""Print the benchmarks' JSON as tables; with --publish, also put it into the docs' data file, tables and plots.

python -m bench.report [FILE.json...] [--publish]
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

from bench import figures, plots

PAGE = figures.PUBLISHED.parent / "performance.md"


def shown(figure):
    if figure.unit == "s":
        seconds = float(figure.value)
        scale, unit = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
        return f"{float(f'{seconds / scale:.3g}'):g} {unit}"
    if figure.unit == "x":
        return f"{float(figure.value):.{2 if float(figure.value) < 10 else 0}f}x"
    return f"{float(figure.value):.0f}%" if figure.unit == "%" else f"{figure.value} {figure.unit}".strip()


def markdown(found, columns=None):
    """One table, with a row for each case."""
    rows = defaultdict(dict)
    for figure in found:
        rows[figure.case][figure.column] = shown(figure)
    columns = columns or list(dict.fromkeys(figure.column for figure in found))

    def line(cells):
        return "| " + " | ".join(cell.replace("*", r"\*").replace("|", r"\|") for cell in cells) + " |"

    body = [line([case, *(row.get(column, "") for column in columns)]) for case, row in rows.items()]
    return "\n".join([line(["", *columns]), "|" + "---|" * (len(columns) + 1), *body])


def everything(found):
    tables = defaultdict(list)
    for figure in found:
        clock = "" if figure.clock in ("", "as called") else f", {figure.clock}"
        tables[f"{figure.hardware}: {figure.table}{clock}"].append(figure)
    return "\n\n".join(f"## {title}\n\n{markdown(table)}" for title, table in tables.items())


def refreshed(page, found):
    """`page` with each table printed anew that follows <!-- hardware; table; clock; cases; column; ... -->.

    The hardware and the cases are regular expressions.
    """

    def table(match):
        hardware, name, clock, cases, *columns = (part.strip() for part in match[1].split(";"))
        picked = [
            figure
            for figure in found
            if re.search(hardware, figure.hardware) and re.search(cases, figure.case)
            if (figure.table, figure.clock) == (name, clock) and figure.column in columns
        ]
        if not picked:
            raise ValueError(f"no figure fits {match[1]!r}")
        return f"<!-- {match[1]} -->\n{markdown(picked, columns)}\n"

    return re.sub(r"<!-- (.*;.*) -->\n(?:\|.*\n)*", table, page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--publish", action="store_true", help="update docs/")
    args, found = parser.parse_args(), []
    for file in args.files:
        found = figures.merged(found, figures.of_run(json.loads(file.read_text())))
    print(everything(found))
    if args.publish:
        timings = [figure for figure in found if not figure.table.startswith("Profile")]
        figures.write(published := figures.merged(figures.read(), timings))
        PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8"), published), encoding="utf-8")
        plots.draw(published, PAGE.parent / "pictures")


if __name__ == "__main__":
    main()
