"""The Triton emitter: a module of kernels, from the templates and a description."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tnlearn.compiler.backends.spell import Code, as_tuple, spell
from tnlearn.compiler.backends.templates import called_by, docstring, fill, listed
from tnlearn.compiler.description import UNWEIGHTED, Description
from tnlearn.compiler.ir import ZERO, Node, X, replaced, var
from tnlearn.compiler.loops import hoisted, is_family, loop_of
from tnlearn.compiler.lower import at_zero, gradient, missing
from tnlearn.compiler.network import Network, Prologue
from tnlearn.compiler.reading.printer import show

GROUP = 4
"""The most terms that share a loop. More would overflow the registers, or the loop's shared memory."""

KINDS = ("linear", "expand", "conv", "recurrent")
"""The templates that make up a neuron's Triton module, in order. The last two take only elementary terms."""


class Term(NamedTuple):
    """What a template knows about one term. Its gradients read the variable `g<k>`."""

    k: int
    at: int  # its place in the expansion
    text: str
    value: Code
    gradient: Code
    learned: dict[str, str]  # the gradient of each declared parameter that it has, after `gradient.setup`
    at_zero: float | None  # f(0), or None where that may not be finite

    def zero_outside(self, inside: str) -> str:
        """The value, as 0 past an edge. There x loads as 0, but cos(0) is 1."""
        return self.value.value if self.at_zero == 0 else f"tl.where({inside}, {self.value.value}, 0.0)"

    def finite_outside(self, inside: str) -> str:
        """The value, for where it meets a zero factor past an edge. That is not enough: log(0) * 0 is NaN."""
        return self.value.value if self.at_zero is not None else self.zero_outside(inside)

    def add_gradients(self, real: str) -> list[str]:
        """Add its share to dx, and to da0, da1, ... Those are summed over the rows, so only `real` ones count."""
        shares = [f"d{name} += tl.where({real}, {value}, 0.0)" for name, value in self.learned.items()]
        return [*self.gradient.setup, f"dx += {self.gradient.value}  # {self.text}", *shares]


class FamilyTerm:
    """What a template knows about one family. `argument` takes the gradient g<k> of its argument on to dx."""

    def __init__(self, terms: "Terms", k: int) -> None:
        description = terms.description
        loop = hoisted(loop_of(description.terms[k]))
        self.k, self.at, self.text = k, description.offsets[k], show(description.terms[k])
        self.block = next(use.block for use in description.uses if use.term == k)
        self.steps, self.members = loop.steps, range(len(loop.members))
        self.own = [description.learned_rows[i] for i in description.learned_by(k)]
        self.is_recurrent = any(name is not after for name, (_, after) in loop.state.items())
        self.argument = terms.code([k], values=False, gradients=True, prefix=f"t{k}_")[0]
        self.name = f"{terms.tag}family{k}"
        self.start = f"state{k} = {self.name}_start(x, {terms.declared}FAST)  # {self.text}"
        self.state = as_tuple([Code([], name.name) for name in loop.state]).value
        starts, afters = zip(*loop.state.values())
        self.starts = as_tuple(spell(starts, "triton"))
        results = (loop.members, [slope for slopes in loop.slopes for slope in slopes], afters)
        codes = iter(spell([node for nodes in results for node in nodes], "triton"))
        self.results = as_tuple([as_tuple([next(codes) for _ in nodes]) for nodes in results])

    def step(self, step: str, cols: str, width: str) -> str:
        own = f"inner_ptr, {cols}, {width}, " if self.own else ""
        return f"f, slopes, state{self.k} = {self.name}_step(state{self.k}, {step}, x, {own}FAST)"

    def member(self, step: str, j: int, first: int) -> str:
        """The number of member j of `step`, where the family's first member has the number `first`."""
        earlier = step if len(self.members) == 1 else f"{len(self.members)} * {step}"
        return f"({first + j} + {earlier})"

    def add_gradients(self, real: str, width: str) -> list[str]:
        """Given the gradients d0, d1, ... of step m's members, add to g<k>, and store those of what it learns."""
        each = 1 + len(self.own)
        sums = [" + ".join(f"d{j} * slopes[{j * each + i}]" for j in self.members) for i in range(each)]
        return [
            f"g{self.k} += {sums[0]}",
            *(
                f"store_learned(dinner_ptr, {row} + m, tl.where({real}, {total}, 0.0), cols, {width}, 0)"
                for row, total in zip(self.own, sums[1:])
            ),
        ]


class WeightGroup(NamedTuple):
    """The blocks whose gradients one program sums. A family has several programs, each with so many of its own."""

    programs: range
    blocks: Sequence[int]
    family: int | None = None


def weight_groups(description: Description) -> list[WeightGroup]:
    """The programs of the weight's gradient along its grid's second axis. The first also sums the bias's."""
    weighted = [use for use in description.uses if use.block != UNWEIGHTED]
    families = [use for use in weighted if is_family(description.terms[use.term])]
    blocks = sorted({use.block for use in weighted if use not in families})
    starts = range(0, len(blocks), GROUP) if weighted else [0]
    groups = [WeightGroup(range(i, i + 1), blocks[start : start + GROUP]) for i, start in enumerate(starts)]
    for _, k, block in families:
        size, first = description.sizes[k], groups[-1].programs.stop if groups else 0
        programs = range(first, first + math.ceil(size / GROUP))
        groups.append(WeightGroup(programs, range(block, block + min(size, GROUP)), k))
    return groups


def kernel_prefix(description: Description) -> str:
    """How the names of the linear layer's kernels start."""
    return "linear" if description.is_sum else "products"


def can_share_pass(description: Description) -> bool:
    """Whether one program can hold every term, and so compute the input's gradient beside the weight's."""
    return (
        description.is_sum and len(description.terms) <= GROUP and not any(map(is_family, description.terms))
    )


class Terms:
    """The `basis` of a template. `all`, `groups` and `uses` have the terms that are not `families`.

    `tag` starts the names of its helpers, in a module with several layers.
    """

    def __init__(self, description: Description, tag: str = "") -> None:
        nodes, activation, self.tag = description.terms, description.prologue.activation, tag
        self.description, self.size = description, description.offsets[-1]
        self.prefix = kernel_prefix(description)
        self.learned = description.learned_rows[-1]
        self.declared = "".join(f"{name.name}, " for name in description.declared)
        self._code: dict[tuple[Any, ...], list[Term]] = {}
        # Past an edge, the input and its normalisation are 0, but the activation of that need not be.
        activated = replaced(nodes, {X: activation})
        self._at_zero = [None if is_family(node) else at_zero(node) for node in activated]
        self.activation = spell([activation], "triton")[0]
        self.activation_gradient = spell([gradient(activation, var("g"))], "triton")[0]
        self.families = {k: FamilyTerm(self, k) for k, node in enumerate(nodes) if is_family(node)}
        self.all = (
            [k for k in range(len(nodes)) if k not in self.families] if self.families else range(len(nodes))
        )
        self.groups = [self.all[start : start + GROUP] for start in range(0, len(self.all), GROUP)]
        self.uses = [use for use in description.uses if use.term not in self.families]
        self.term_groups = [self.uses[start : start + GROUP] for start in range(0, len(self.uses), GROUP)]
        self.weight_groups, self.can_share_pass = weight_groups(description), can_share_pass(description)
        self.formula = spell([description.formula], "triton", like="p0", prefix="u")[0]
        self.slopes = spell(description.slopes, "triton", like="g", prefix="u")

    def code(
        self, ks: Iterable[int], values: bool = True, gradients: bool = False, prefix: str = "t"
    ) -> list[Term]:
        """Triton code on the variable `x` for the terms `ks`, to be run in order: each value, then its gradients.

        Later code reuses the temporaries of earlier code. `prefix` starts their names.
        """
        key = (ks := tuple(ks), values, gradients, prefix)
        if key not in self._code:
            roots = [self._roots(k, values, gradients) for k in ks]
            codes = iter(spell([node for named in roots for node in named.values()], "triton", prefix=prefix))
            self._code[key] = [
                self._term(k, {name: next(codes) for name in named}) for k, named in zip(ks, roots)
            ]
        return self._code[key]

    def _roots(self, k: int, values: bool, gradients: bool) -> dict[str, Node]:
        """A term's value, under "", and then the gradient of each variable that it has."""
        node, g = self.description.terms[k], var(f"g{k}")
        node = loop_of(node).argument if is_family(node) else node
        roots = {"": node if values else X, X.name: gradient(node, g) if gradients else X}
        for name in self.description.declared if gradients else ():
            if (found := gradient(node, g, name)) is not ZERO:
                roots[name.name] = found
        return roots

    def _term(self, k: int, codes: dict[str, Code]) -> Term:
        value = codes.pop("")
        slope = Code([line for code in codes.values() for line in code.setup], codes.pop(X.name).value)
        learned, text = {name: code.value for name, code in codes.items()}, show(self.description.terms[k])
        return Term(k, self.description.offsets[k], text, value, slope, learned, self._at_zero[k])

    def prologue(self, cols: str, width: str, axis: int) -> list[str]:
        """Keep the tile x, whose rows lie along `axis`, as z, and make x what the terms read."""
        call = f"x = {self.tag}prologue(z, {self._row(cols, width, axis)}FAST)"
        return ["z = x", call] if self.description.prologue != Prologue() else []

    def prologue_backward(self, cols: str, width: str, axis: int) -> list[str]:
        """Turn dx into the gradient of z."""
        call = f"dx = {self.tag}prologue_backward(z, dx, {self._row(cols, width, axis)}FAST)"
        return [call] if self.description.prologue != Prologue() else []

    def _row(self, cols: str, width: str, axis: int) -> str:
        return f"{cols} < {width}, {width}, {axis}, " if self.description.prologue.norm else ""

    def load_declared(self, cols: str, width: str, like: str = "x") -> list[str]:
        rows = range(len(self.description.declared))
        return [f"a{i} = load_learned(inner_ptr, {i}, {cols}, {width}, {like})" for i in rows]

    def zero_gradients(self, like: str = "x", of_x: bool = True) -> list[str]:
        names = (X, *self.description.declared) if of_x else self.description.declared
        return [f"d{name.name} = tl.zeros_like({like})" for name in names]

    def store_declared(self, width: str, axis: int, at: str = "dinner_ptr") -> list[str]:
        rows = range(len(self.description.declared))
        return [f"store_learned({at}, {i}, da{i}, cols, {width}, {axis})" for i in rows]


def render(kinds: Iterable[str], title: str, standalone: bool = False, **context: Any) -> str:
    """A self-contained Triton module: the named templates, and the helpers that they call.

    A `standalone` one ends with a launcher of the linear kernels.
    """
    kernels = "\n\n".join(fill(name, GROUP=GROUP, **context) for name in kinds)
    bases = [context["basis"]] if "basis" in context else dict.fromkeys(context.get("layers", ()))
    own = [fill(name, basis=basis).strip() for basis in bases for name in ("families", "prologue")]
    helpers = "\n\n\n".join(filter(None, [fill("common").strip(), *own]))
    imports = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
    if standalone:
        imports = f"import numpy as np\nimport torch\n{imports}"
    launcher = [fill("standalone", **context)] if standalone else []
    return "\n\n".join([docstring(title), imports, kernels, called_by(kernels, helpers), *launcher])


def source(description: Description, only: str | None = None) -> str:
    """The Triton kernels of every layer; or `only` those of one of the `KINDS`."""
    if lacking := missing(description.terms, "triton"):
        return docstring(f"No kernels: Triton has no {', '.join(lacking)}. See .torch_source.") + "\n"
    has_prologue = description.prologue != Prologue()
    kinds: Sequence[str] = KINDS if description.is_elementary and not has_prologue else KINDS[:2]
    if only is not None:  # the other layers go through the expansion
        kinds = (only if only in kinds else "expand",)
    title = f"Triton kernels for {_named(description)}."
    return render(kinds, title, standalone=only == "linear" and not has_prologue, basis=Terms(description))


def network_source(network: Network) -> str:
    """The kernel of a network's forward pass. The first layer reads memory, and alike later ones share their code."""
    later: dict[Description, Terms] = {}
    for i, description in enumerate(network[1:], start=1):
        if description not in later:
            later[description] = Terms(description, f"layer{i}_")
    layers = [Terms(network[0], "layer0_"), *map(later.get, network[1:])]
    title = f"The forward pass of a network. Its layers have {'; then '.join(map(_named, network))}."
    return render(["network"], title, layers=layers)


def _named(description: Description) -> str:
    activation, norm, _ = description.prologue
    steps = [f"{norm} normalisation"] if norm else []
    if activation is not X:
        steps.append(show(activation))
    basis = f"the basis {listed(description.terms)}"
    return f"{basis} after {' and '.join(steps)}" if steps else basis
