"""From log joint densities to responsibilities, with exp and log on vectors."""

from __future__ import annotations

import math

from daskgmm._kernels.bits import exponent, power_of_two, rounder
from daskgmm._kernels.compiler import block, inlined
from daskgmm._kernels.vectors import (
    WIDTH,
    Vector,
    load,
    store,
    total,
    where_less,
    width_for,
    zeros_for,
)
from daskgmm._types import FloatArray

# Rows of the `per_row` buffer.
WEIGHT, LOG_DENSITY, LABEL = range(3)

_LOG_2 = math.log(2)
_LOG_2_HEAD = 0.693145751953125  # so short that its multiples are exact
_LOG_2_TAIL = 1.4286068203094173e-06
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_NEGLIGIBLE = -500.0  # products of smaller responsibilities would be subnormal, and slow
# Float32 serves rough sweeps alone, for which 1e-5 is exact.
_ROUGH_EXP_TERMS, _ROUGH_NEGLIGIBLE = 6, -16.0


@inlined
def exp(x: Vector) -> Vector:
    """eˣ = 2ⁿ eʳ for x ≤ 0, with r = x - n log 2 near 0 and eʳ from its Taylor series."""
    rounded = x * (1 / _LOG_2) + rounder(x)
    n = rounded - rounder(x)
    r = x - n * _LOG_2_HEAD - n * _LOG_2_TAIL
    first, least = 0, _NEGLIGIBLE
    if width_for(x) > WIDTH:
        first, least = len(_EXP_SERIES) - _ROUGH_EXP_TERMS, _ROUGH_NEGLIGIBLE
    series = _EXP_SERIES[first] - zeros_for(x)
    for term in range(first + 1, len(_EXP_SERIES)):
        series = series * r + _EXP_SERIES[term]
    return where_less(x, least, 0.0, series * power_of_two(rounded))


@inlined
def log(x: Vector) -> Vector:
    """log x = n log 2 + 2 atanh z for x > 0, with z = (x - 2ⁿ) / (x + 2ⁿ) near 0."""
    rounded = exponent(x * math.sqrt(2.0))
    nearest = power_of_two(rounded)
    z = (x - nearest) / (x + nearest)
    series = _ATANH_SERIES[0] - zeros_for(x)
    for term in range(1, len(_ATANH_SERIES)):
        series = series * (z * z) + _ATANH_SERIES[term]
    return (rounded - rounder(x)) * _LOG_2 + series * z


@block
def softmax(joint: FloatArray, n: int, per_row: FloatArray, sums: FloatArray) -> None:
    """Replace each log joint density lⱼ by w rⱼ, with rⱼ = exp(lⱼ - L) and L = log Σ exp lⱼ.

    Keeps each row's L and likeliest component, and adds Σ w L and -Σ w log max r to `sums`.
    """
    likelihood = entropy = zeros_for(joint)
    for t in range(0, n, width_for(joint)):
        top, label = load(joint, 0, t), zeros_for(joint)
        for j in range(1, len(joint)):
            value = load(joint, j, t)
            label = where_less(top, value, float(j), label)
            top = where_less(top, value, value, top)
        mass = zeros_for(joint)
        for j in range(len(joint)):
            share = exp(load(joint, j, t) - top)
            store(joint, j, t, share)
            mass += share
        weight = load(per_row, WEIGHT, t)
        scale = weight / mass
        for j in range(len(joint)):
            store(joint, j, t, load(joint, j, t) * scale)
        log_mass = log(mass)
        store(per_row, LOG_DENSITY, t, top + log_mass)
        store(per_row, LABEL, t, label)
        likelihood += weight * (top + log_mass)
        entropy += weight * log_mass
    sums[0] += total(likelihood)
    sums[1] += total(entropy)
