"""The examples of the docs and docstrings run, and what the docs quote from the code is current."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import tnlearn
from bench import figures, report
from tnlearn.compiler.functions import TABLE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "docs"})  # noqa: S102


def test_docstrings(tmp_path, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.chdir(tmp_path)
    names = [found.name for found in pkgutil.walk_packages(tnlearn.__path__, "tnlearn.")]
    results = [doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch}) for name in names]
    assert not any(result.failed for result in results) and sum(result.attempted for result in results) > 10


def undocumented(thing):
    """The arguments that a docstring neither names nor refers to with "arguments are those of `Other`"."""
    doc, known = inspect.getdoc(thing), {"self"}
    assert doc, f"{thing.__qualname__} has no docstring"
    for other in re.findall(r"(?i)arguments (?:and shapes )?are those of\s+`([\w.]+)`", doc):
        owner = torch.nn if other.startswith("nn.") else tnlearn
        known.update(inspect.signature(getattr(owner, other.removeprefix("nn."))).parameters)
    known.update(re.findall(r"\w+", re.sub(r"(?m)^ *>>>.*", "", doc)))  # an example explains nothing
    return [name for name in inspect.signature(thing).parameters if name not in known]


@pytest.mark.parametrize("name", [*tnlearn.__all__, "compile", "plot", *tnlearn.init.__all__])
def test_docstrings_name_every_argument(name):
    thing = getattr(tnlearn.init if name in tnlearn.init.__all__ else tnlearn, name)
    assert thing.__doc__
    if name not in ("CompiledNeuron", "BackendError", "InputError"):  # users do not construct these
        assert not undocumented(thing)
    for key, method in inspect.getmembers(thing, inspect.isfunction):
        is_ours = method.__module__.startswith("tnlearn")
        if is_ours and not key.startswith("_") and key != "extra_repr":
            assert not undocumented(method), key


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_short(page):
    assert len(page.read_text(encoding="utf-8")) <= 20_000


def function_list():
    """The list in docs/language.md. `python -m tests.test_docs` prints it."""
    entries = []
    for row in TABLE:
        parts = zip(row.signature.replace("!", "").split(", "), row.settings)
        names = "/".join(name for name in row.names.split() if ":" not in name)
        signature = ", ".join(f"*{part}*" if setting else part for part, setting in parts)
        if names:
            entries.append(
                f"**{names}**"
                + f"({signature})" * (signature != "x")
                + "†" * (not row.triton + row.definition)
            )
    return ",\n".join(", ".join(entries[start : start + 5]) for start in range(0, len(entries), 5)) + "."


def test_the_function_list_is_the_table():
    assert function_list() in (ROOT / "docs" / "language.md").read_text(encoding="utf-8")


def test_the_readme_quotes_a_real_kernel():
    source = tnlearn.compile("x + x**2 + sin(x)").source
    for line in blocks(ROOT / "README.md", "py")[0].splitlines():
        assert line in source


def test_the_performance_page_shows_the_published_figures():
    page = report.PAGE.read_text(encoding="utf-8")
    assert report.refreshed(page, figures.read()) == page
    assert report.refreshed(page.replace("x |", "x (stale) |"), figures.read()) == page


if __name__ == "__main__":
    print(function_list())
