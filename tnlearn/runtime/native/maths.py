"""The elementary functions as arithmetic on vectors, since calls to the C library do not vectorise.

Each is within a few units in the last place over the whole range, in float32 and float64, and treats NaN,
infinity and signed zeros as torch does. A lane's result never depends on the lanes beside it.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

import mpmath
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from tnlearn.runtime.native.vectors import Lanes, call, fma, primitive, where

INF, NAN = math.inf, math.nan
_LN2 = "0.6931471805599453094172321214581765680755"
_LOG10_E = "0.4342944819032518276511289189166050822944"
_HALF_PI = "1.5707963267948966192313216916397514420985846996875529104874722962"


def _pick(x: Lanes, single: int, double: int) -> int:
    return single if x.is_single else double


def _fraction_bits(x: Lanes) -> int:
    return _pick(x, 23, 52)


def _bias(x: Lanes) -> int:
    return _pick(x, 127, 1023)


def _limits(x: Lanes) -> np.finfo:
    return np.finfo(np.float32 if x.is_single else np.float64)


def _parts(digits: str, x: Lanes, count: int) -> list[float]:
    """Numbers of x's type whose sum is the constant with these digits."""
    rest, parts = Fraction(digits), []
    for _ in range(count):
        parts.append(float(_limits(x).dtype.type(float(rest))))
        rest -= Fraction(parts[-1])
    return parts


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Horner's rule. The constant term is first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


@cache
def _fit(function: Callable[[mpmath.mpf], mpmath.mpf], terms: int) -> list[float]:
    """The coefficients of the polynomial that meets `function` at the Chebyshev points of [-1, 1]."""
    with mpmath.workdps(30):
        return [float(c) for c in reversed(mpmath.chebyfit(function, [-1, 1], terms))]


def _clamp(x: Lanes, low: float, high: float) -> Lanes:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _nearest(x: Lanes, scale: float) -> tuple[Lanes, Lanes]:
    """The integer nearest to x * scale: as a real, and in the low bits of an integer."""
    shift = 1.5 * 2.0 ** _fraction_bits(x)
    shifted = fma(x, scale, shift)
    return shifted - shift, shifted.bits


def _power_of_two(low_bits: Lanes, x: Lanes) -> Lanes:
    return ((low_bits + _bias(x)) << _fraction_bits(x)).from_bits


def _library(name: str, *operands: Lanes) -> Lanes:
    """The C library's function of each lane in turn."""
    first = operands[0]
    builder = first.builder
    result = cgutils.alloca_once_value(builder, first.value)
    with cgutils.for_range(builder, ir.IntType(32)(first.count)) as loop:
        scalars = [builder.extract_element(operand.value, loop.index) for operand in operands]
        value = call(builder, name + "f" * first.is_single, first.element, scalars)
        builder.store(builder.insert_element(builder.load(result), value, loop.index), result)
    return first.new(builder.load(result))


def _except_for(rare: Lanes, usual: Lanes, name: str, *operands: Lanes) -> Lanes:
    """`usual`, with the C library's result in the `rare` lanes."""
    builder = usual.builder
    result = cgutils.alloca_once_value(builder, usual.value)
    with builder.if_then(rare.any(), likely=False):
        builder.store(where(rare, _library(name, *operands), usual).value, result)
    return usual.new(builder.load(result))


def _unless_all(x: Lanes, argument: float, value: float, function: Callable[[Lanes], Lanes]) -> Lanes:
    """function(x), which in float64 is skipped if every lane is `argument`, whose result is `value`.

    The estimators take the logarithm of a feature's tails, and their exponential. Most rows have none.
    """
    if x.is_single:
        return function(x)
    result = cgutils.alloca_once_value(x.builder, x.like(value).value)
    with x.builder.if_then((x != argument).any()):
        x.builder.store(function(x).value, result)
    return x.new(x.builder.load(result))


# Signs, rounding and roots: one instruction each.


@primitive
def sqrt(x: Lanes) -> Lanes:
    return x.call("sqrt")


@primitive
def floor(x: Lanes) -> Lanes:
    return x.call("floor")


@primitive
def ceil(x: Lanes) -> Lanes:
    return x.call("ceil")


@primitive
def trunc(x: Lanes) -> Lanes:
    return x.call("trunc")


@primitive
def rint(x: Lanes) -> Lanes:
    return x.call("rint")


@primitive
def copysign(x: Lanes, other: Lanes) -> Lanes:
    return x.call("copysign", other)


@primitive
def nan_to_num(x: Lanes, nan: Lanes) -> Lanes:
    largest = float(_limits(x).max)
    return where(x != x, nan, _clamp(x, -largest, largest))


# Exponentials


def _reduced(x: Lanes) -> tuple[Lanes, Lanes]:
    """n, and expm1(r), where x = n * log(2) + r."""
    n, _ = _nearest(x, 1 / math.log(2))
    high, low = _parts(_LN2, x, 2)
    return n, _small_expm1(fma(n, -low, fma(n, -high, x)))


def _small_expm1(r: Lanes) -> Lanes:
    return fma(r * r, _polynomial(r, [1 / math.factorial(k) for k in range(2, _pick(r, 8, 14))]), r)


def _scaled(p: Lanes, n: Lanes) -> Lanes:
    """(1 + p) * 2**n, in two steps, so that it overflows and underflows gradually."""
    half, half_bits = _nearest(n, 0.5)
    first = _power_of_two(half_bits, p)
    return fma(p, first, first) * _power_of_two(_nearest(n - half, 1.0)[1], p)


@primitive
def exp(x: Lanes) -> Lanes:
    return _unless_all(x, 0, 1, _exp)


def _exp(x: Lanes) -> Lanes:
    n, p = _reduced(_clamp(x, _pick(x, -105, -746), _pick(x, 89, 710)))
    return _scaled(p, n)


@primitive
def exp2(x: Lanes) -> Lanes:
    x = _clamp(x, _pick(x, -152, -1077), _pick(x, 129, 1025))
    n = rint(x)
    return _scaled(_small_expm1((x - n) * math.log(2)), n)


@primitive
def expm1(x: Lanes) -> Lanes:
    n, p = _reduced(_clamp(x, -40, _pick(x, 89, 710)))
    half = _power_of_two(_nearest(n, 1.0)[1] - 1, x)  # 2**n itself may overflow
    return copysign(where(n == 0, p, 2 * fma(p, half, half - 0.5)), x)


@primitive
def tanh(x: Lanes) -> Lanes:
    twice = 2 * abs(x)
    n, p = _reduced(where(twice > 40, 40, twice))
    scale = _power_of_two(_nearest(n, 1.0)[1], x)
    t = fma(p, scale, scale - 1)
    return copysign(t / (t + 2), x)


@primitive
def sinh(x: Lanes) -> Lanes:
    t, root = expm1(abs(x)), exp(0.5 * abs(x))
    return copysign(where(abs(x) > 80, 0.5 * root * root, 0.5 * (t + t / (t + 1))), x)


@primitive
def cosh(x: Lanes) -> Lanes:
    root = exp(0.5 * abs(x))  # exp(x) overflows before cosh(x) does
    return fma(0.5 * root, root, 0.5 / (root * root))


# Logarithms


def _split_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """n and log(m), where x = m * 2**n and m is within a factor sqrt(2) of 1; for positive, finite x."""
    shift, subnormal = _fraction_bits(x), x < float(_limits(x).tiny)
    bits = where(subnormal, x * 2.0**shift, x).bits
    exponent = (bits + (x.like(1.0).bits - x.like(math.sqrt(0.5)).bits)) >> shift
    f = (bits - ((exponent - _bias(x)) << shift)).from_bits - 1
    n = (exponent | x.like(2.0**shift).bits).from_bits - (2.0**shift + _bias(x))
    s = f / (f + 2)  # log(m) = 2 atanh(s)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(_pick(x, 4, 10))])
    return where(subnormal, n - shift, n), fma(s, tail - f, f)


def _log_edges(x: Lanes, usual: Lanes) -> Lanes:
    return where(x < INF, where(x > 0, usual, where(x == 0, x.like(-INF), NAN)), x)


@primitive
def log(x: Lanes) -> Lanes:
    return _unless_all(x, 1, 0, _log)


def _log(x: Lanes) -> Lanes:
    (n, rest), (high, low) = _split_log(x), _parts(_LN2, x, 2)
    return _log_edges(x, fma(n, high, fma(n, low, rest)))


@primitive
def log2(x: Lanes) -> Lanes:
    n, rest = _split_log(x)
    return _log_edges(x, fma(rest, 1 / math.log(2), n))


@primitive
def log10(x: Lanes) -> Lanes:
    high, low = _parts(_LOG10_E, x, 2)
    natural = log(x)
    return _log_edges(x, fma(natural, high, natural * low))


@primitive
def log1p(x: Lanes) -> Lanes:
    rounded = 1 + x
    lost = where((rounded > 0) & (rounded < INF), (x - (rounded - 1)) / rounded, 0)
    return where(rounded == 1, x, log(rounded) + lost)


@primitive
def atanh(x: Lanes) -> Lanes:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


@primitive
def asinh(x: Lanes) -> Lanes:
    size = abs(x)
    huge = size > 1e9  # where x * x may overflow, asinh(x) is log(2x)
    usual = log1p(where(huge, size, size + size * size / (1 + sqrt(fma(size, size, 1)))))
    return copysign(where(huge, log(size) + math.log(2), usual), x)


@primitive
def power(x: Lanes, exponent: Lanes) -> Lanes:
    """With x = m * 2**n, the product exponent * n is kept exact, so only that with log(m) has an error to magnify."""
    n, log_m = _split_log(where(x == 0, 1, x))
    high, rest = exponent * n, exponent * log_m
    k, k_bits = _nearest(fma(rest, 1 / math.log(2), high), 1.0)
    twos, (ln2_high, ln2_low) = high - k, _parts(_LN2, x, 2)
    small = fma(fma(exponent, n, -high), ln2_high, twos * ln2_low)
    p, scale = _small_expm1(fma(twos, ln2_high, rest) + small), _power_of_two(k_bits, x)
    usual = where(x == 0, where(exponent > 0, 0, where(exponent < 0, INF, scale)), fma(p, scale, scale))
    is_tame = (abs(rest) < 1.25) & (abs(k) < _bias(x) - 2) & (x < INF) & (x.bits >= 0)
    return _except_for(~is_tame, usual, "pow", x, exponent)


# Trigonometry


def _sine(x: Lanes, quarter_turns: int) -> Lanes:
    """sin(|x| + quarter_turns * pi/2), unless x is `_far`. A sine and a cosine of one x share all but the choice."""
    r = abs(x)
    n, turns = _nearest(r, 2 / math.pi)
    for part in _parts(_HALF_PI, x, 3):
        r = fma(n, -part, r)
    z, terms = r * r, range(1, _pick(x, 5, 9))
    sine = fma(r * z, _polynomial(z, [(-1) ** k / math.factorial(2 * k + 1) for k in terms]), r)
    cosine = fma(z, _polynomial(z, [(-1) ** k / math.factorial(2 * k) for k in terms]), 1)
    turns, top = turns + quarter_turns, x.width - 1
    return (where((turns << top) < 0, cosine, sine).bits ^ ((turns >> 1) << top)).from_bits


def _odd_sine(x: Lanes) -> Lanes:
    return (_sine(x, 0).bits ^ (x.bits & x.like(-0.0).bits)).from_bits


def _far(x: Lanes) -> Lanes:
    """Where three parts of pi/2 are too few."""
    return abs(x) > _pick(x, 10**5, 10**9)


@primitive
def sin(x: Lanes) -> Lanes:
    return _except_for(_far(x), _odd_sine(x), "sin", x)


@primitive
def cos(x: Lanes) -> Lanes:
    return _except_for(_far(x), _sine(x, 1), "cos", x)


@primitive
def tan(x: Lanes) -> Lanes:
    return _except_for(_far(x), _odd_sine(x) / _sine(x, 1), "tan", x)


def _atan_ratio(t: mpmath.mpf) -> mpmath.mpf:
    x = mpmath.sqrt((t + 1) / 2)
    return (mpmath.atan(x) / x - 1) / x**2


@primitive
def atan(x: Lanes) -> Lanes:
    steep = abs(x) > 1
    r = where(steep, 1 / abs(x), abs(x))
    angle = fma(r * r * r, _polynomial(fma(r + r, r, -1), _fit(_atan_ratio, _pick(x, 9, 21))), r)
    return copysign(where(steep, math.pi / 2 - angle, angle), x)


@primitive
def asin(x: Lanes) -> Lanes:
    return atan(x / sqrt((1 - x) * (1 + x)))


@primitive
def acos(x: Lanes) -> Lanes:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


# The error function: a polynomial in x**2 up to 1, and from there on its distance from 1.


def _erf_ratio(t: mpmath.mpf) -> mpmath.mpf:
    x = mpmath.sqrt((t + 1) / 2)
    return mpmath.erf(x) / x


def _scaled_erfc(t: mpmath.mpf) -> mpmath.mpf:
    x = 9 / (t + 2) - 2  # from 7 down to 1
    return mpmath.erfc(x) * mpmath.exp(x**2)


@primitive
def erf(x: Lanes) -> Lanes:
    near = x * _polynomial(fma(x + x, x, -1), _fit(_erf_ratio, _pick(x, 7, 12)))
    size = where(abs(x) > 6, 6, abs(x))
    n, p = _reduced(-size * size)
    scale = _power_of_two(_nearest(n, 1.0)[1], x)
    tail = fma(p, scale, scale) * _polynomial(9 / (size + 2) - 2, _fit(_scaled_erfc, _pick(x, 7, 16)))
    return where(size < 1, near, copysign(1 - tail, x))
