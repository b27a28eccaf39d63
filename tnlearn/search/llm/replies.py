"""Finds the formula in a model's reply. The text is only ever given to the grammar."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tnlearn.compiler.ir import Node, X, walk
from tnlearn.compiler.reading.parser import parse
from tnlearn.errors import ExpressionError

_LONGEST = 8000  # characters that are read from the end of a reply
_MOST_TRIES = 32

_RETURN = re.compile(r"(?:^|[:`*])[ \t>*-]{0,16}return\b", re.MULTILINE | re.IGNORECASE)
_FENCE = re.compile(r"```(?:(?:python|py|text|math|plaintext)\b)?|<[/|]?[a-z_]{3,}\|?>", re.IGNORECASE)
# What stands between a formula and the prose around it.
_BREAK = re.compile(
    r"[`$\"“”:;]|(?<![<>=!\w])=(?!=)|(?<=[y)])=(?!=)|\b(?:return|is|be|try|use|propose|suggest|where(?!\()|which)\b"
    r"|(?<!\d)\.(?=\s)|\.(?=\s*$|\s+[^-+*/)\s])|,(?=\s[a-z]{2,}\s)",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"^[ \t]*(?!x\b|params\b)([^\W\d]\w*) *([-+*/]?)= *(.+)", re.MULTILINE)
_UNPACKING = re.compile(r"^[ \t]*(\w+(?:, *\w+)+) *= *params\b", re.MULTILINE)
_NAME = re.compile(r"(?<![\w.])\w+\b(?![(\[=])")
_ENDLESS = re.compile("polygamma|zeta", re.IGNORECASE)  # at -1e12, each sums 1e12 terms of a series

CUT_OFF = "the reply was cut off; raise max_tokens, or turn thinking off through extra_body"


class Reply(NamedTuple):
    """The model's text, or why there is none.

    Attributes:
        lasting: whether the failure is unlikely to pass by itself.
        cut_off: whether the model ran out of tokens.
        answered: whether the server took the request, and answered in time.
    """

    text: str = ""
    failure: str = ""
    lasting: bool = False
    cut_off: bool = False
    answered: bool = True


def read_reply(reply: str, params: int) -> Node:
    """The last formula in `reply` outside its thoughts.

    Raises:
        ExpressionError: for the likeliest formula, if none can be read.
    """
    answer = reply.rpartition("</think>")[2].partition("<think>")[0][-_LONGEST:]
    errors = []
    for text in islice(_fragments(_FENCE.sub("\n\n", answer)), _MOST_TRIES):
        try:
            if found := _ENDLESS.search(text):
                raise ExpressionError(f"a reply may not use {found[0]}")
            nodes = walk([parse(text, params)])
        except ExpressionError as error:
            errors.append(error)
            continue
        if X in nodes and not any(node.op == "project" for node in nodes):
            return nodes[-1]
        errors.append(ExpressionError("the formula is not an elementwise function of x"))
    raise errors[0] if errors else ExpressionError("the reply holds no formula")


def _fragments(answer: str) -> Iterator[str]:
    """What may be the formula, the likeliest first."""
    answer = _join_lines(answer)
    # A reply that returns something is judged by that alone, never by a scrap of its prose.
    if returns := [answer[found.end() :].partition("\n")[0] for found in _RETURN.finditer(answer)]:
        unpacked = dict.fromkeys(re.findall(r"\w+", " ".join(_UNPACKING.findall(answer))))
        assigned = {name: f"params[{i}]" for i, name in enumerate(unpacked)}
        for name, operator, line in _ASSIGNMENT.findall(answer):
            value = _written_out(line, assigned)
            value = f"({assigned.get(name, name)}) {operator} ({value})" if operator else value
            assigned[name] = value if len(value) <= _LONGEST else name  # y = y*y doubles it
        yield from (_written_out(line, assigned) for line in reversed(returns))
        return
    lines = answer.strip().splitlines()
    for line in reversed(lines):
        parts = [
            _bare(part) for part in _BREAK.split(line) if re.search(r"(?<![a-z])x\b", part, re.IGNORECASE)
        ]
        # Without params, only a line that is a formula from end to end is taken for one.
        whole = _bare(re.sub(r"^\s*(y|f\(x\))\s*=", "", line))
        yield from sorted(
            (part for part in parts if "params[" in part or part == whole), key=len, reverse=True
        )


def _written_out(line: str, assigned: dict[str, str]) -> str:
    """The formula that `line` starts with, with what was assigned to each name in its place."""
    return _NAME.sub(
        lambda name: f"({assigned[name[0]]})" if name[0] in assigned else name[0],
        _bare(_BREAK.split(line)[0]),
    )


def _join_lines(answer: str) -> str:
    """`answer` without comments, and with each formula that runs over several lines on one."""
    lines: list[str] = []
    for line in answer.splitlines():
        line, last = line.partition("#")[0].rstrip(), lines[-1] if lines else ""
        started = "params[" in last or re.search(r"return\s*\(", last)
        is_open = last.count("(") > last.count(")") or re.search(r"[-+/\\]$|[^*]\*$", last)
        goes_on = re.match(r"\s*[-+]\s*params\[\d+\]\s*([-+*/]|$)", line)
        if started and line and (is_open or goes_on):
            lines[-1] = last.removesuffix("\\") + " " + line
        else:
            lines.append(line)
    return "\n".join(lines)


def _bare(text: str) -> str:
    return text.strip(" \t*,`$.").replace("\\*", "*")
