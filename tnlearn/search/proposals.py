"""From the terms that a search found to a neuron for a network, which learns their inner constants."""

from collections.abc import Sequence
from functools import cache
from itertools import chain

from tnlearn.compiler.canonical import canonical
from tnlearn.compiler.ir import Node, X, var
from tnlearn.compiler.reading.parser import parse, substitute
from tnlearn.compiler.reading.printer import number, show, show_term
from tnlearn.search.engine.constants import parameter
from tnlearn.search.engine.curves import FeatureCurves
from tnlearn.search.engine.least_squares import rounded
from tnlearn.search.engine.refine import template_of
from tnlearn.search.engine.terms import degree_of

_KNOTS = (-1.5, -1, -0.5, 0, 0.5, 1, 1.5)
_HIGHEST = 3  # power of x; a network gains nothing from the tails that higher ones fit


@cache
def _bends() -> dict[str, list[Node]]:
    """Terms for features of about unit size. Each feature then moves their constants, so a coarse grid will do."""
    texts = {
        "waves": [f"sin({a}*x + {b})" for a in (1.5, 2, 3, 4, 5, 6, 8, 10) for b in (0, 1.5)],
        "steps": [f"tanh({a}*x + {-a * knot})" for a in (3, 8) for knot in _KNOTS],
        "hinges": [f"relu(x + {-knot})" for knot in _KNOTS],
    }
    return {kind: [canonical(parse(text)) for text in each] for kind, each in texts.items()}


def with_bends(terms: Sequence[Node], curves: FeatureCurves, most: int) -> list[tuple[Node, ...]]:
    """The best subset of `terms`, waves, steps and hinges; then the most waves, and steps, that are allowed."""
    bends, low = _bends(), [term for term in terms if 0 < degree_of(term) <= _HIGHEST]
    mixed = curves.best_subsets([*low, *chain(*bends.values())], most)
    alike = (max(curves.best_subsets(bends[kind], most), key=len) for kind in ("waves", "steps"))
    return [next((subset for subset in mixed if subset != (X,)), (X,)), *alike]


def learning_neuron(terms: Sequence[Node]) -> str:
    """x and `terms`, with the polynomials inside their functions declared as learned parameters.

    >>> learning_neuron([parse("sin(2.1*x)"), parse("x**2")])
    'x + x**2 + sin(a1*x + a2); a1=2.1, a2=0'
    """
    # In this order, neurons that differ only in their starts share their compiled code.
    others = sorted(set(terms) - {X}, key=lambda term: (term.op, show(term)))
    template = template_of([X, *others], offsets=True)
    names = {parameter(i).name: var(f"a{i + 1}") for i in range(len(template.guess))}
    text = " + ".join(show_term(substitute(term, names)) for term in template.terms)
    values = (f"{name.name}={number(rounded(it, 3))}" for name, it in zip(names.values(), template.guess))
    return f"{text}; {', '.join(values)}" if names else text
