"""From text to the grammar's tree, or to an error that says what is wrong and where."""

import re
from functools import cache
from typing import Any, NoReturn

from lark import Lark, Token, Tree
from lark.exceptions import UnexpectedInput

from tnlearn.compiler.files import GRAMMAR
from tnlearn.errors import ExpressionError

MAX_LENGTH = 20_000

_HINTS = {
    "=": "write only the right-hand side, with no '='; learned parameters follow a ';', as in sin(a*x); a=1",
    "|": "write an absolute value as abs(x)",
    "√": "write a root as sqrt(x)",
    "'": "text in quotes is not an expression",
    '"': "text in quotes is not an expression",
}
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}

Span = tuple[int, int]


def read_tree(text: str) -> Tree[Token]:
    if len(text) > MAX_LENGTH:
        fail(text, f"the length is past the limit of {MAX_LENGTH} characters", (MAX_LENGTH, MAX_LENGTH + 1))
    if not text.strip():
        raise ExpressionError("the expression is empty")
    try:
        return _lark().parse(text.translate(_FULL_WIDTH))
    except UnexpectedInput as error:
        raise _explained(text, error) from None


def fail(text: str, cause: str, place: Tree[Token] | Token | Span) -> NoReturn:
    raise ExpressionError(cause, text, place if isinstance(place, tuple) else span_of(place))


@cache
def _lark() -> Lark:
    return Lark(GRAMMAR.read_text(encoding="utf-8"), parser="lalr", lexer="basic", propagate_positions=True)


def span_of(item: Tree[Token] | Token) -> Span:
    place: Any = item.meta if isinstance(item, Tree) else item
    return place.start_pos, place.end_pos


def _explained(text: str, error: UnexpectedInput) -> ExpressionError:
    token, start = getattr(error, "token", None), error.pos_in_stream or 0
    if token is not None and token.type == "$END":
        end = len(text.rstrip())
        missing = ": a ')' is missing" if text.count("(") > text.count(")") else ""
        if re.search(r"<[^<>]*,[^<>]*$", text):
            missing = missing or ": a '>' is missing"
        return ExpressionError(f"the expression ends early{missing}", text, (end, end + 1))
    found = text[start : start + len(token or " ")]
    cause = _HINTS.get(found[0], f"this is not an expression: unexpected {found[:20]!r}")
    if re.fullmatch(r"\d,\d", text[max(0, start - 1) : start + 2]):
        cause = "a comma is not a decimal point; write 0.5"
    elif found == "," and re.search(r"[\w)>]\s*<\s*\w+\s*$", text[max(0, start - 40) : start]):
        cause = "a '*' is missing before this projection"
    return ExpressionError(cause, text, (start, start + len(found)))
