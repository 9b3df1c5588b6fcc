"""From log joint densities to responsibilities, with exp and log on vectors."""

from __future__ import annotations

import math

from daskgmm._kernels.compiled.bits import exponent, power_of_two, rounder
from daskgmm._kernels.compiled.compiler import block, inlined
from daskgmm._kernels.compiled.vectors import (
    WIDTH,
    Vector,
    load,
    polynomial,
    store,
    total,
    where_less,
    width_for,
    zeros_for,
)
from daskgmm._types import FloatArray

# Rows of the `per_row` buffer.
WEIGHT, LOG_DENSITY, LABEL, MASS = range(4)

_LOG_2 = math.log(2)
_NEGLIGIBLE = -500.0  # products of smaller responsibilities would be subnormal, and slow
_ROUGH_NEGLIGIBLE = -16.0  # float32 serves rough sweeps alone, for which 1e-5 is exact

# Taylor series, highest power first, made shorter by Chebyshev's economization of all terms but the
# constant. 2ʳ for |r| ≤ ½, right to 7e-16 and to 3e-7:
_EXP_SERIES = (
    7.072586199478506e-09,
    1.0205905949645675e-07,
    1.321544258648601e-06,
    1.5252672922171345e-05,
    0.0001540353044173877,
    0.0013333558200798775,
    0.009618129107606887,
    0.05550410866465165,
    0.24022650695910094,
    0.6931471805599461,
    1.0,
)
_ROUGH_EXP_SERIES = (0.00133908674, 0.00966637369, 0.055503571, 0.240223489, 0.693147188, 1.0)
# 2 atanh(z) / z in powers of z², for |z| ≤ 3 - √8, which makes a logarithm right to 3e-16:
_ATANH_SERIES = (
    0.1662252594971192,
    0.18140141675140967,
    0.22222863621641048,
    0.28571424124236344,
    0.40000000011258263,
    0.6666666666666204,
    2.0,
)


@inlined
def exp(x: Vector) -> Vector:
    """eˣ = 2ⁿ 2ʳ for x ≤ 0, with r = x / log 2 - n near 0 and 2ʳ from a polynomial."""
    rounded = x * (1 / _LOG_2) + rounder(x)
    r = x * (1 / _LOG_2) - (rounded - rounder(x))
    if width_for(x) > WIDTH:
        near_one, least = polynomial(r, _ROUGH_EXP_SERIES), _ROUGH_NEGLIGIBLE
    else:
        near_one, least = polynomial(r, _EXP_SERIES), _NEGLIGIBLE
    return where_less(x, least, 0.0, near_one * power_of_two(rounded))


@inlined
def log(x: Vector) -> Vector:
    """log x = n log 2 + 2 atanh z for x > 0, with z = (x - 2ⁿ) / (x + 2ⁿ) near 0."""
    rounded = exponent(x * math.sqrt(2.0))
    nearest = power_of_two(rounded)
    z = (x - nearest) / (x + nearest)
    return (rounded - rounder(x)) * _LOG_2 + polynomial(z * z, _ATANH_SERIES) * z


@block
def find_likeliest(joint: FloatArray, n: int, per_row: FloatArray) -> None:
    """Keep each row's highest log joint density, and the first component that has it."""
    for t in range(0, n, width_for(joint)):
        top, label = load(joint, 0, t), zeros_for(joint)
        for j in range(1, len(joint)):
            value = load(joint, j, t)
            label = where_less(top, value, float(j), label)
            top = where_less(top, value, value, top)
        store(per_row, LOG_DENSITY, t, top)
        store(per_row, LABEL, t, label)


@block
def softmax(joint: FloatArray, n: int, per_row: FloatArray, sums: FloatArray) -> None:
    """Replace each log joint density lⱼ by w rⱼ, with rⱼ = exp(lⱼ - L) and L = log Σ exp lⱼ.

    It follows `find_likeliest`. It keeps each row's L, and adds Σ w L and -Σ w log max r to `sums`.
    The loops are short, so that the processor overlaps their turns.
    """
    step = width_for(joint)
    for t in range(0, n, step):
        top, mass = load(per_row, LOG_DENSITY, t), zeros_for(joint)
        for j in range(len(joint)):
            odds = exp(load(joint, j, t) - top)
            store(joint, j, t, odds)
            mass += odds
        store(per_row, MASS, t, mass)
    likelihood = entropy = zeros_for(joint)
    for t in range(0, n, step):
        mass, weight = load(per_row, MASS, t), load(per_row, WEIGHT, t)
        scale = weight / mass
        for j in range(len(joint)):
            store(joint, j, t, load(joint, j, t) * scale)
        log_mass = log(mass)
        log_density = load(per_row, LOG_DENSITY, t) + log_mass
        store(per_row, LOG_DENSITY, t, log_density)
        likelihood += weight * log_density
        entropy += weight * log_mass
    sums[0] += total(likelihood)
    sums[1] += total(entropy)
