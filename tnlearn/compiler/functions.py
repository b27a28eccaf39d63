"""The table of functions: each with its gradient and its spelling in each backend."""

from dataclasses import dataclass

from tnlearn.compiler.ir import Node
from tnlearn.locks import compiled_once


@dataclass(frozen=True)
class Function:
    """One row. `gradient`, `definition` and `requires` are written in the language itself.

    Args:
        names: the printed name, then its aliases. `name:word` is the call with the option "word".
            Rows may share a name; the arguments of a call then choose the row.
        gradient: for each operand, separated by ";", its gradient given the result `y` and the result's
            gradient `g`. A mask is a `where` around `g`, as in torch, so that it also stops an infinite `g`.
        torch: the torch spelling, with `{0}`, `{1}` for the arguments. A row without one is shorthand
            for its `definition`.
        triton: the Triton spelling. Without one Triton runs the `definition`; without either the function
            takes the torch route.
        definition: the value in terms of other rows. Without one, NumPy or `scipy.special` folds constants.
        signature: the parameters. One with a `!` or a default is a setting, which must be a number.
        ufunc: its name in NumPy or `scipy.special`, where that differs.
        requires: conditions on the settings, separated by ";".
        boolean: whether the result is a mask.
    """

    names: str
    gradient: str = ""
    torch: str = ""
    triton: str = ""
    definition: str = ""
    signature: str = "x"
    ufunc: str = ""
    requires: str = ""
    boolean: bool = False

    @compiled_once
    def name(self) -> str:
        return self.names.split()[0]

    @compiled_once
    def native(self) -> str:
        """The native spelling: an operator's own, or a call of the vectorised function. The rest is as for Triton."""
        if self.name in _VECTORISED:
            return f"{_VECTORISED[self.name]}({_holes(self.signature)})"
        return self.torch if self.torch == self.triton else ""

    @compiled_once
    def parameters(self) -> tuple[str, ...]:
        return tuple(part.partition("=")[0].rstrip("!") for part in self.signature.split(", "))

    @compiled_once
    def defaults(self) -> dict[str, float]:
        pairs = (part.split("=") for part in self.signature.split(", ") if "=" in part)
        return {name: float(value) for name, value in pairs}

    @compiled_once
    def usage(self) -> str:
        """The parameters as the docs and errors show them."""
        return self.signature.replace("!", "").replace("learn=0", "learn=False")

    @compiled_once
    def settings(self) -> tuple[bool, ...]:
        """For each parameter, whether it is a setting."""
        return tuple("=" in part or "!" in part for part in self.signature.split(", "))


_SAME_NAME = (
    "abs sqrt floor ceil trunc copysign where nan_to_num exp exp2 expm1 log log2 log10 log1p "
    "sin cos tan asin acos atan sinh cosh tanh asinh atanh erf"
)
_VECTORISED = {**{name: name for name in _SAME_NAME.split()}, "round": "rint", "pow": "power"}
"""The rows that runtime/native/maths.py has, and their names there."""

_PAIR = "x, other"
_SCALE, _ALPHA = 1.0507009873554805, 1.6732632423543772  # of selu
_GELU_TANH = "tanh(sqrt(2/pi)*(x + 0.044715*x**3))"


def _holes(signature: str) -> str:
    return ", ".join(f"{{{i}}}" for i in range(signature.count(",") + 1))


def _plain(names: str, gradient: str, triton: str = "", signature: str = "x", ufunc: str = "") -> Function:
    """A row that torch has under its printed name.

    `triton` is the module that has it, "tl" or "libdevice"; or "FAST", for a helper of kernels/common.py.jinja.
    """
    name, holes = names.split()[0], _holes(signature)
    spellings = {"": "", "FAST": f"{name}({holes}, FAST)"}
    spelling = spellings.get(triton, f"{triton}.{name}({holes})")
    return Function(names, gradient, f"torch.{name}({holes})", spelling, signature=signature, ufunc=ufunc)


def _special(names: str, gradient: str, signature: str = "x", requires: str = "") -> Function:
    """A row of `torch.special` that Triton lacks."""
    return _defined(f"torch.special.{names}", gradient, "", signature, requires)


def _defined(call: str, gradient: str, definition: str, signature: str = "x", requires: str = "") -> Function:
    """A row that Triton computes from other rows. `call` is torch's name for it, then any aliases."""
    names, spelling = call.rpartition(".")[2], f"{call.split()[0]}({_holes(signature)})"
    return Function(names, gradient, spelling, "", definition, signature, requires=requires)


def _short(names: str, definition: str, signature: str = "x") -> Function:
    return Function(names, definition=definition, signature=signature)


def _operator(names: str, gradient: str, sign: str, ufunc: str) -> Function:
    spelling = f"{{0}} {sign} {{1}}"
    return Function(names, gradient, spelling, spelling, "", _PAIR, ufunc, boolean=not gradient)


# fmt: off
TABLE: tuple[Function, ...] = (
    # Arithmetic. In the IR, "add" takes any number of arguments.
    _operator("add", "g; g", "+", "add"),
    _operator("mul multiply", "g*other; g*x", "*", "multiply"),
    _operator("div divide true_divide", "g/other; -g*(y/other)", "/", "divide"),
    Function("neg negative", "-g", "-{0}", "-{0}", ufunc="negative"),
    _short("sub subtract", "x - other", _PAIR),
    _short("add", "x + alpha*other", "x, other, alpha!"),
    _short("sub subtract", "x - alpha*other", "x, other, alpha!"),
    _short("rsub", "other - x", _PAIR),
    _short("positive float double tensor as_tensor", "x"),
    _short("type_as to", "x", _PAIR),
    _short("zeros_like", "0"),
    _short("ones_like", "1"),
    _short("full_like", "fill_value", "x, fill_value!"),
    _short("lerp", "x + weight*(end - x)", "x, end, weight"),
    _short("addcmul", "x + value*tensor1*tensor2", "x, tensor1, tensor2, value=1"),
    _short("addcdiv", "x + value*tensor1/tensor2", "x, tensor1, tensor2, value=1"),

    # Powers and roots
    _plain("pow power float_power",
           "where(exponent == 0, 0, g*(exponent*x**(exponent - 1)));"
           "g*where((x == 0) & (exponent >= 0), 0, y*log(x))", "libdevice", "x, exponent"),
    _plain("sqrt", "g/(2*y)", "tl"),
    Function("rsqrt", "g*(-0.5*y**3)", "torch.rsqrt({0})", "tl.rsqrt({0})", "1/sqrt(x)"),
    _plain("hypot", "g*(x/y); g*(other/y)", "libdevice", _PAIR),
    _short("square", "x**2"),
    _short("reciprocal", "1/x"),
    _short("cbrt", "sign(x)*abs(x)**(1/3)"),

    # Exponentials and logarithms
    _plain("exp", "g*y", "FAST"),
    _plain("exp2", "g*(log(2)*y)", "tl"),
    _plain("expm1", "g*(y + 1)", "libdevice"),
    _plain("log ln", "g/x", "tl"),
    _plain("log2", "g/(log(2)*x)", "libdevice"),
    _plain("log10", "g/(log(10)*x)", "libdevice"),
    _plain("log1p", "g/(x + 1)", "libdevice"),
    _short("log", "log(x)/log(base)", "x, base"),
    _short("ldexp", "x*2**other", _PAIR),
    _defined("torch.logaddexp", "g/(1 + exp(other - x)); g/(1 + exp(x - other))",
             "maximum(x, other) + log1p(exp(-abs(x - other)))", _PAIR),
    _defined("torch.logaddexp2", "g/(1 + exp2(other - x)); g/(1 + exp2(x - other))",
             "maximum(x, other) + log1p(exp2(-abs(x - other)))/log(2)", _PAIR),
    _defined("torch.xlogy", "where((x == 0) & (other <= 0), 0, xlogy(g, other)); g*x/other",
             "where((x == 0) & (other == other), 0, x*log(other))", _PAIR),
    _defined("torch.special.xlog1py", "where((x == 0) & (other <= -1), 0, xlog1py(g, other)); g*x/(other + 1)",
             "where((x == 0) & (other == other), 0, x*log1p(other))", _PAIR),
    _defined("torch.special.entr", "g*-(1 + log(x))", "where(x <= 0, log(x == 0), -x*log(x))"),
    _defined("torch.logit", "g/(x*(1 - x))", "log(x/(1 - x))"),
    _short("logit", "logit(clamp(x, eps, 1 - eps))", "x, eps!"),

    # Trigonometric and hyperbolic
    _plain("sin", "g*cos(x)", "FAST"),
    _plain("cos", "g*-sin(x)", "FAST"),
    _plain("tan", "g*(1 + y**2)", "libdevice"),
    _plain("asin arcsin", "g*rsqrt(1 - x**2)", "libdevice"),
    _plain("acos arccos", "g*-rsqrt(1 - x**2)", "libdevice"),
    _plain("atan arctan", "g/(1 + x**2)", "libdevice"),
    _plain("atan2 arctan2",
           "g*where(x**2 + other**2 == 0, 0, other/(x**2 + other**2));"
           "g*where(x**2 + other**2 == 0, 0, -x/(x**2 + other**2))", "libdevice", _PAIR),
    _plain("sinh", "g*cosh(x)", "libdevice"),
    _plain("cosh", "g*sinh(x)", "libdevice"),
    _plain("tanh", "g*(1 - y**2)", "FAST"),
    _plain("asinh arcsinh", "g*rsqrt(x**2 + 1)", "libdevice"),
    _plain("acosh arccosh", "g*rsqrt(x**2 - 1)", "libdevice"),
    _plain("atanh arctanh", "g/(1 - x**2)", "libdevice"),
    # Near zero, cos(pi*x) - y cancels; its series does not.
    _defined("torch.sinc",
             "g*where(abs(x) < 0.03, x*(-pi**2/3 + x**2*(pi**4/30 + x**2*(-pi**6/840 + x**2*(pi**8/45360)))),"
             "(cos(pi*x) - y)/x)", "where(x == 0, 1, sin(pi*x)/(pi*x))"),
    _defined("torch.deg2rad radians", "g*(pi/180)", "x*(pi/180)"),
    _defined("torch.rad2deg degrees", "g*(180/pi)", "x*(180/pi)"),

    # Special functions
    _plain("erf", "g*(2/sqrt(pi)*exp(-x**2))", "tl"),
    _plain("erfc", "g*(-2/sqrt(pi)*exp(-x**2))", "libdevice"),
    _plain("erfinv", "g*(sqrt(pi)/2*exp(y**2))", "libdevice"),
    _defined("torch.special.ndtr", "g*(exp(-0.5*x**2)/sqrt(2*pi))", "0.5*erfc(-sqrt(0.5)*x)"),
    _special("erfcx", "g*(2*x*y - 2/sqrt(pi))"),
    _special("ndtri", "g*(sqrt(2*pi)*exp(y**2/2))"),
    _special("log_ndtr", "g*(exp(-(y + x**2/2))/sqrt(2*pi))"),
    _plain("lgamma gammaln", "g*digamma(x)", ufunc="gammaln"),
    _special("digamma psi", "g*polygamma(1, x)"),
    _special("polygamma", "g*polygamma(n + 1, x)", "n!, x", requires="0 <= n <= 100; n == floor(n)"),
    _special("i0", "g*i1(x)"),
    _special("i0e", "g*(i1e(x) - sign(x)*y)"),
    _special("i1", "g*where(x == 0, 0.5, i0(x) - y/x)"),
    _special("i1e", "g*where(x == 0, 0.5, i0e(x) - y*(sign(x) + 1/x))"),
    Function("zeta", "g*(-s*zeta(s + 1, x))", "torch.special.zeta({0}, {1})", signature="s!, x"),
    Function("gammainc igamma", "g*exp((a - 1)*log(x) - x - lgamma(a))",
             "torch.igamma(torch.full_like({1}, {0}), {1})", signature="a!, x", requires="a > 0"),
    Function("gammaincc igammac", "g*-exp((a - 1)*log(x) - x - lgamma(a))",
             "torch.igammac(torch.full_like({1}, {0}), {1})", signature="a!, x", requires="a > 0"),

    # Signs and rounding
    _plain("abs absolute fabs", "g*sign(x)", "tl"),
    _defined("torch.sign sgn", "0", "(x > 0) - (x < 0)"),
    _plain("copysign", "g*where(x == 0, 0, y/x); 0", "libdevice", _PAIR),
    _plain("floor", "0", "tl"),
    _plain("ceil", "0", "tl"),
    _plain("trunc fix", "0", "libdevice"),
    Function("round rint", "0", "torch.round({0})", "libdevice.rint({0})", ufunc="rint"),
    Function("round_to round", "0", "torch.round({0}, decimals=int({1}))", "", "round(x*10**decimals)/10**decimals",
             "x, decimals!", requires="abs(decimals) <= 15; decimals == floor(decimals)"),
    _defined("torch.frac", "g", "x - trunc(x)"),
    _plain("fmod", "g; -g*trunc(x/other)", "libdevice", _PAIR),
    _defined("torch.remainder mod", "g; -g*floor_divide(x, other)",
             "where((fmod(x, other) != 0) & ((fmod(x, other) < 0) != (other < 0)),"
             "fmod(x, other) + other, fmod(x, other))", _PAIR),
    Function("floor_divide div:floor divide:floor", "0; 0", "torch.div({0}, {1}, rounding_mode='floor')",
             definition="round((x - remainder(x, other))/other)", signature=_PAIR),
    _short("div:trunc divide:trunc", "trunc(x/other)", _PAIR),

    # Comparisons and choices. A choice between x and a bound is written so that NaN comes through.
    _operator("lt less", "", "<", "less"),
    _operator("le less_equal", "", "<=", "less_equal"),
    _operator("gt greater", "", ">", "greater"),
    _operator("ge greater_equal", "", ">=", "greater_equal"),
    _operator("eq", "", "==", "equal"),
    _operator("ne not_equal", "", "!=", "not_equal"),
    _operator("logical_and", "", "&", "logical_and"),
    _operator("logical_or", "", "|", "logical_or"),
    Function("logical_not", "", "~{0}", "~{0}", boolean=True),
    _short("logical_xor", "(x != 0) != (other != 0)", _PAIR),
    _short("isnan", "x != x"),
    _short("isfinite", "x - x == 0"),  # stored layers have this text; `lower` keeps such a difference exact
    _short("isinf", "(x == x) & ~isfinite(x)"),
    _short("signbit", "copysign(1, x) < 0"),
    _short("masked_fill", "where(mask, value, x)", "x, mask, value!"),
    _short("heaviside", "where(x == 0, values, x > 0)", "x, values"),
    _plain("where", "0; where(condition, g, 0); where(condition, 0, g)", "tl", "condition, x, other"),
    _defined("torch.maximum max",
             "where(x < other, 0, where(x == other, g/2, g)); where(x > other, 0, where(x == other, g/2, g))",
             "where((x > other) | (x != x), x, other)", _PAIR),
    _defined("torch.minimum min",
             "where(x > other, 0, where(x == other, g/2, g)); where(x < other, 0, where(x == other, g/2, g))",
             "where((x < other) | (x != x), x, other)", _PAIR),
    _short("fmax", "where((x >= other) | (other != other), x, other)", _PAIR),
    _short("fmin", "where((x <= other) | (other != other), x, other)", _PAIR),
    _defined("torch.clamp clip", "where((x >= min) & (x <= max), g, 0)", "clamp_max(clamp_min(x, min), max)",
             "x, min!, max!"),
    _defined("torch.clamp_min clamp clip", "where(x >= min, g, 0)", "where(x < min, min, x)", "x, min!"),
    _defined("torch.clamp_max clamp clip", "where(x <= max, g, 0)", "where(x > max, max, x)", "x, max!"),
    Function("nan_to_num", "g*isfinite(x)", "torch.nan_to_num({0}, {1})", "nan_to_num({0}, {1})",
             "where(x != x, nan, x)", "x, nan=0"),
    _short("nan_to_num", "where(isinf(x), where(x > 0, posinf, neginf), nan_to_num(x, nan))",
           "x, nan!, posinf!, neginf!"),

    # Activations
    _defined("torch.relu", "where(x <= 0, 0, g)", "where(x < 0, 0, x)"),
    _defined("F.relu6", "where((x <= 0) | (x >= 6), 0, g)", "clamp(x, 0, 6)"),
    _defined("F.leaky_relu leakyrelu", "where(x > 0, g, g*negative_slope)", "where(x > 0, x, negative_slope*x)",
             "x, negative_slope=0.01"),
    _defined("F.threshold", "where(x <= threshold, 0, g)", "where(x <= threshold, value, x)",
             "x, threshold!, value!"),
    _defined("F.elu", "where(x > 0, g, g*(alpha*exp(x)))", "where(x > 0, x, alpha*expm1(x))", "x, alpha=1"),
    _defined("F.celu", "where(x > 0, g, g*exp(x/alpha))", "where(x > 0, x, alpha*expm1(x/alpha))",
             "x, alpha=1", "alpha != 0"),
    _defined("F.selu", f"g*({_SCALE}*where(x > 0, 1, {_ALPHA}*exp(x)))", f"{_SCALE}*elu(x, {_ALPHA})"),
    _defined("torch.sigmoid expit", "g*((1 - y)*y)", "1/(1 + exp(-x))"),
    _defined("F.logsigmoid log_sigmoid", "g*sigmoid(-x)", "clamp_max(x, 0) - log1p(exp(-abs(x)))"),
    _defined("F.silu swish", "g*(sigmoid(x)*(1 + x*(1 - sigmoid(x))))", "x*sigmoid(x)"),
    _defined("F.gelu gelu:none", "g*(0.5*(1 + erf(sqrt(0.5)*x)) + x*exp(-0.5*x**2)*(1/sqrt(2*pi)))",
             "x*(0.5*(1 + erf(sqrt(0.5)*x)))"),
    Function("gelu_tanh gelu:tanh",
             f"g*(0.5*(1 + {_GELU_TANH}) + 0.5*x*(1 - {_GELU_TANH}**2)*(sqrt(2/pi)*(1 + 3*0.044715*x**2)))",
             "F.gelu({0}, approximate='tanh')", definition=f"x*(0.5*(1 + {_GELU_TANH}))"),
    _defined("F.softplus", "where(beta*x > threshold, g, g*sigmoid(beta*x))",
             "where(beta*x > threshold, x, log1p(exp(beta*x))/beta)", "x, beta=1, threshold=20", "beta != 0"),
    _defined("F.mish", "g*(tanh(softplus(x)) + x*sigmoid(x)*(1 - tanh(softplus(x))**2))", "x*tanh(softplus(x))"),
    _defined("F.softsign", "g/(1 + abs(x))**2", "x/(1 + abs(x))"),
    _defined("F.tanhshrink", "g*tanh(x)**2", "x - tanh(x)"),
    _defined("F.hardtanh", "where((x <= min_val) | (x >= max_val), 0, g)", "clamp(x, min_val, max_val)",
             "x, min_val=-1, max_val=1", "min_val <= max_val"),
    _defined("F.hardsigmoid", "where((x > -3) & (x < 3), g/6, 0)", "clamp(x + 3, 0, 6)/6"),
    _defined("F.hardswish", "where(x <= -3, 0, where(x < 3, g*(x/3 + 0.5), g))", "x*hardsigmoid(x)"),
    _defined("F.hardshrink", "where(abs(x) <= lambd, 0, g)", "where(abs(x) <= lambd, 0, x)", "x, lambd=0.5"),
    _defined("F.softshrink", "where(abs(x) <= lambd, 0, g)", "x - clamp(x, -lambd, lambd)", "x, lambd=0.5",
             "lambd >= 0"),
)
# fmt: on

FUNCTIONS: dict[str, Function] = {row.name: row for row in TABLE if row.torch}
"""The rows that can be a node's `op`."""


def is_mask(node: Node) -> bool:
    return node.op in FUNCTIONS and FUNCTIONS[node.op].boolean


ONE_PASS_GRADIENTS = {
    "relu": ("torch.ops.aten.threshold_backward({0}, {1}, 0)", "x"),
    "tanh": ("torch.ops.aten.tanh_backward({0}, {1})", "y"),
    "sigmoid": ("torch.ops.aten.sigmoid_backward({0}, {1})", "y"),
    "silu": ("torch.ops.aten.silu_backward({0}, {1})", "x"),
    "mish": ("torch.ops.aten.mish_backward({0}, {1})", "x"),
    "gelu": ("torch.ops.aten.gelu_backward({0}, {1})", "x"),
    "gelu_tanh": ("torch.ops.aten.gelu_backward({0}, {1}, approximate='tanh')", "x"),
}
"""Gradients that torch computes in one pass over memory, from `g` and "x" or "y". A row needs no entry here."""

SPELLINGS: dict[str, list[Function]] = {}
"""The rows that each accepted name can mean."""
for _row in TABLE:
    for _name in _row.names.split():
        SPELLINGS.setdefault(_name, []).append(_row)

_REFUSALS = {
    "is not elementwise": "softmax softmin log_softmax sum mean prod std var norm median amax amin argmax argmin "
    "cumsum cumprod logsumexp matmul mm dot inner outer sort flip roll diff normalize layer_norm glu cat stack",
    "is not deterministic": "rand randn rand_like randn_like normal bernoulli dropout rrelu",
    "has a learned parameter; use leaky_relu, or declare one: where(x > 0, x, a*x); a=0.25": "prelu",
    "has no gradient in torch": "bessel_j0 bessel_j1 bessel_y0 bessel_y1 airy_ai nextafter spherical_bessel_j0 "
    "chebyshev_polynomial_t chebyshev_polynomial_u hermite_polynomial_h laguerre_polynomial_l "
    "legendre_polynomial_p",
}
REFUSED: dict[str, str] = {name: why for why, names in _REFUSALS.items() for name in names.split()}
"""Names that people try, with the reason that each is refused."""
