"""The recurrent cells: their equations, the derivatives that follow from them, and their code in each backend."""

from collections.abc import Sequence

from tnlearn.compiler.backends.spell import Code, spell, spell_lowered
from tnlearn.compiler.ir import ONE, ZERO, Node, make, transform, var, walk
from tnlearn.compiler.lower import gradient, lower
from tnlearn.compiler.reading.parser import rule, substitute


class Cell:
    """One step. Each gate is an activation of its part of the input's sums plus its part of the state's.

    Args:
        mode: torch's name for the cell.
        h: the next h, from the gates, the old h and the new c.
        c: a second value, if the cell has one, from the gates and the old c.
        activations: each gate's name and function, in the order of the weights. If the last has no function,
            it is the state's part alone, and the input's part is the old c. Otherwise c is a state.

    Attributes:
        splits_last: whether the last gate keeps its two parts apart, as a GRU's does.
        has_memory: whether c is a state, as in an LSTM.
    """

    def __init__(self, mode: str, h: str, c: str = "", **activations: str) -> None:
        self.mode, self.activations, self.gates = mode, activations, len(activations)
        self.updates = {"c": c, "h": h} if c else {"h": h}
        self.splits_last = "" in activations.values()
        self.has_memory = bool(c) and not self.splits_last
        self.states = 2 if self.has_memory else 1

    def slopes(self, one_pass: bool = False) -> dict[str, tuple[str, Node]]:
        """The gradient of a new memory, each gate's sum, the old c and the old h, as "dh" or "dc" and a factor.

        The factors read only what forward keeps: the gates, h, and the old c if it is a state, or else the new.
        """
        gates = {name: make(op, var(name)) if op else var(name) for name, op in self.activations.items()}
        new_c = substitute(rule(self.updates.get("c", "c")), gates)
        new_h = substitute(rule(self.updates["h"]), {**gates, "c": new_c})
        kept = {value: name for name, value in gates.items()} | ({} if self.has_memory else {new_c: "c"})

        def read(node: Node, args: list[Node]) -> Node:
            return var(kept[node]) if node in kept else node.with_args(args)

        def slope(of: Node) -> tuple[str, Node]:
            grad, result = ("dc", new_c) if self.has_memory and of in walk(new_c.args) else ("dh", new_h)
            return grad, transform([gradient(result, ONE, of, one_pass)], read)[0]

        slopes = {name: slope(var(name)) for name in (*gates, "c", "h")}
        return {"new_c": slope(new_c), **slopes} if self.has_memory else slopes

    def triton_forward(self) -> Code:
        """Statements that make the gates from the input's sums p and the state's, q + b, and update c and h."""
        lines = []
        for k, (name, op) in enumerate(self.activations.items()):
            total = f"widen(p[{k}]) + b[{k}] + q[{k}]"
            if not op:
                lines += [f"{name}, c = b[{k}] + q[{k}], widen(p[{k}])"]
            elif op == "sigmoid":  # the table's spelling has a slower exp, for accuracy that no gate needs
                lines += [f"{name} = tl.sigmoid({total})"]
            else:
                lines += [f"{name} = {total}", *_assign([name], spell([make(op, var(name))], "triton"))]
        updates = spell([rule(text) for text in self.updates.values()], "triton")
        return Code(lines + _assign(list(self.updates), updates), "")

    def native_forward(self) -> Code:
        """Statements that make the gates from the sums p0, p1, ... and q0, q1, ..., and update c and h."""
        lines = []
        for k, (name, op) in enumerate(self.activations.items()):
            if op:
                total = make("add", var(f"p{k}"), var(f"q{k}"))
                lines += _assign([name], spell([make(op, total)], "native", like="h"))
            else:
                lines += [f"{name}, c = q{k}, p{k}"]
        updates = spell([rule(text) for text in self.updates.values()], "native", like="h")
        return Code(lines + _assign(list(self.updates), updates), "")

    def backward(self, backend: str) -> Code:
        """Statements that set d<gate> for each gate, and turn dc and dh into those of the step before."""
        names, roots = [], []
        for name, (grad, factor) in self.slopes().items():
            root = factor if factor is ZERO else make("mul", var(grad), factor)
            if factor.op == "where":  # a mask: as a factor of 0 it would turn an infinite dh into NaN
                root = make("where", *factor.args[:2], var(grad))
            names.append("dc" if name == "new_c" else f"d{name}")
            roots.append(make("add", var("dc"), root) if name == "new_c" else root)
        return Code(_assign(names, spell(roots, backend, like="dh")), "")

    def torch_source(self) -> str:
        """A module with `step(gates, h, c)`, which activates the gates in place and returns the new h and c.

        Its `slopes(out, gates, h, c)` fills `out` with the gates' factors, and returns the other three or None.
        """
        unpack = f"[{', '.join(self.activations)}] = gates"
        step = ["def step(gates, h, c):", unpack]
        step += [f"{name}.{op}_()" for name, op in self.activations.items() if op]
        step += _assign(list(self.updates), _in_torch([rule(text) for text in self.updates.values()]))
        slopes = ["def slopes(out, gates, h, c):", unpack]
        factors = {name: node for name, (_, node) in self.slopes(one_pass=True).items() if node is not ZERO}
        codes = dict(zip(factors, _in_torch(list(factors.values()))))
        slopes += [line for code in codes.values() for line in code.setup]
        for k, (name, op) in enumerate(self.activations.items()):
            value = codes[name].value  # with an activation, a call of its one-pass backward
            slopes.append(f"{value[:-1]}, grad_input=out[{k}])" if op else f"out[{k}].copy_({value})")
        others = ", ".join(codes[name].value if name in codes else "None" for name in ("new_c", "c", "h"))
        functions = ([*step, "return h, c"], [*slopes, f"return {others}"])
        return "\n\n\n".join(["import torch", *map("\n    ".join, functions)]) + "\n"


CELLS = (
    Cell("RNN_TANH", h="y", y="tanh"),
    Cell("RNN_RELU", h="y", y="relu"),
    Cell("LSTM", c="f*c + i*g", h="o*tanh(c)", i="sigmoid", f="sigmoid", g="tanh", o="sigmoid"),
    Cell("GRU", c="tanh(c + r*n)", h="lerp(c, h, z)", r="sigmoid", z="sigmoid", n=""),
)
MODES = tuple(cell.mode for cell in CELLS)


def _assign(names: Sequence[str], codes: Sequence[Code]) -> list[str]:
    return [line for name, code in zip(names, codes) for line in (*code.setup, f"{name} = {code.value}")]


def _in_torch(roots: Sequence[Node]) -> list[Code]:
    """A step's time is in its number of calls, so a + b*c becomes one call, and so does a + w*(b - a)."""

    def fuse(node: Node, args: list[Node]) -> Node:
        if node.op == "tanh" and args[0].op == "multiply_add":  # a new tensor, which nothing else reads
            return make("tanh_", *args)
        if node.op != "add" or args[1].op != "mul":
            return node.with_args(args)
        start, (weight, other) = args[0], args[1].args
        if other.op == "sub" and other.args[1] is start:
            return make("lerp", start, other.args[0], weight)
        return make("multiply_add", start, weight, other)

    return spell_lowered(transform(lower(roots, "torch"), fuse), "torch", like="h")
