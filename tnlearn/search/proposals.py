"""From the terms that a search found to a neuron for a network, which learns their inner constants."""

from collections.abc import Sequence

from tnlearn.compiler.ir import Node, X, var
from tnlearn.compiler.reading.parser import substitute
from tnlearn.compiler.reading.printer import number, show_term
from tnlearn.search.engine.constants import parameter
from tnlearn.search.engine.refine import template_of


def learning_neuron(terms: Sequence[Node]) -> str:
    """x and `terms`, with the polynomials inside their functions declared as learned parameters.

    >>> from tnlearn.compiler.reading.parser import parse
    >>> learning_neuron([parse("sin(2.1*x)"), parse("x**2")])
    'x + sin(a1*x + a2) + x**2; a1=2.1, a2=0'
    """
    template = template_of(list(dict.fromkeys([X, *terms])), offsets=True)
    names = {parameter(i).name: var(f"a{i + 1}") for i in range(len(template.guess))}
    text = " + ".join(show_term(substitute(term, names)) for term in template.terms)
    values = (f"{name.name}={number(float(f'{it:.3g}'))}" for name, it in zip(names.values(), template.guess))
    return f"{text}; {', '.join(values)}" if names else text
