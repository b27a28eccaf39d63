"""Everything that a search says to a language model."""

from collections.abc import Sequence

import numpy as np

from tnlearn.search.engine.data import Data
from tnlearn.search.llm.skeleton import Equation

_SYSTEM = "You are a scientist who finds formulas for data. You answer with one line of Python."
_TASK = """\
Find a function f of one number x, so that a target y is the sum of f over {features} features, plus a constant.
The features have mean {mean:.2g} and standard deviation {deviation:.2g}.
{background}
Complete this function with a single return line:

def equation(x, params):
    return ...

Write each constant as one of params[0] to params[{last}]; they are fitted for you. End with a constant term.
You may use + - * / ** and sin, cos, tanh, exp, log, sqrt, abs, relu and sigmoid. Do not sum or index x.
{extra}"""
# A small model keeps to the format only if it has seen itself use it. It also copies, so these differ.
_OPENINGS = (
    "return params[0]*x + params[1]",
    "return params[0]*x**2 + params[1]*x + params[2]",
    "return params[0]*sin(params[1]*x) + params[2]*x + params[3]",
    "return params[0]*exp(params[1]*x) + params[2]",
)
# At a low temperature, equal prompts get equal replies.
_REQUESTS = (
    "Add one term.",
    "Try a power of x.",
    "Replace one term with a different function.",
    "Try a periodic term.",
    "Try a term that grows or decays exponentially.",
    "Try a simpler formula.",
    "Try a product of two functions of x.",
    "Put a constant inside a function.",
    "Try a term that levels off.",
    "Try a polynomial of higher degree.",
    "Try something unlike these.",
)
_EXAMPLES = 3


class Prompts:
    """Makes the chats of an iteration: the task, earlier formulas as the model's own turns, and a request."""

    def __init__(
        self,
        data: Data,
        most_params: int,
        background: str | None,
        extra: str | None,
        rng: np.random.Generator,
    ) -> None:
        x = data.sample(4096, rng).inputs()
        self.rng = rng
        self.task = _TASK.format(
            features=len(x),
            mean=x.mean().item(),
            deviation=x.std().item(),
            background=f"Background: {background}\n" if background else "",
            last=most_params - 1,
            extra=extra or "",
        ).strip()

    def chats(self, count: int, ranked: Sequence[Equation]) -> list[list[dict[str, str]]]:
        """`ranked` is the experience so far, best first."""
        requests = np.resize(self.rng.permutation(len(_REQUESTS)), count)
        openings = [[(_OPENINGS[i % len(_OPENINGS)], "That is the right format.")] for i in range(count)]
        examples = [self._examples(ranked) for _ in range(count)] if ranked else openings
        return [self._chat(shown, _REQUESTS[request]) for shown, request in zip(examples, requests)]

    def _examples(self, ranked: Sequence[Equation]) -> list[tuple[str, str]]:
        """The best, after a few others that are likelier the better they are."""
        chances = 1 / np.arange(1, len(ranked)) ** 1.5
        others = np.argsort(self.rng.exponential(size=len(chances)) / chances)[: _EXAMPLES - 1] + 1
        chosen = (ranked[rank] for rank in (*sorted(others, reverse=True), 0))
        return [
            (it.text, f"Score {-it.formula.mse:.4g} (negative MSE), R² {it.formula.r2:.6f}.") for it in chosen
        ]

    def _chat(self, examples: list[tuple[str, str]], request: str) -> list[dict[str, str]]:
        turns = [("system", _SYSTEM), ("user", self.task)]
        for equation, verdict in examples:
            turns += [("assistant", equation), ("user", f"{verdict} Give a better formula.")]
        turns[-1] = ("user", f"{turns[-1][1]} {request}")
        return [{"role": role, "content": content} for role, content in turns]
