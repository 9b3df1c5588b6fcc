"""The M-step's building blocks: Σ r, Σ r (x - μ) and Σ r (x - μ)(x - μ)ᵀ for a tile of rows.

`resp[j]` holds component j's weighted responsibilities. Matrices get their lower triangle only.
"""

from __future__ import annotations

from daskgmm._kernels.compiled.compiler import block
from daskgmm._kernels.compiled.vectors import (
    DEPTH,
    add_sums,
    load,
    repeat,
    spread,
    stack,
    store,
    total,
    where_less,
    width_for,
    zeros_for,
)
from daskgmm._kernels.layout import PANEL
from daskgmm._types import FloatArray


@block
def row_sum(resp: FloatArray, n: int, j: int) -> float:
    """Σ r"""
    weight = zeros_for(resp)
    for t in range(0, n, width_for(resp)):
        weight += load(resp, j, t)
    return total(weight)


@block
def count_above(resp: FloatArray, n: int, j: int, least: float) -> float:
    """How many r exceed `least`."""
    count = zeros_for(resp)
    for t in range(0, n, width_for(resp)):
        count += where_less(least, load(resp, j, t), 1.0, 0.0)
    return total(count)


@block
def keep_above(
    tile: FloatArray, n: int, resp: FloatArray, j: int, least: float, kept: FloatArray
) -> int:
    """Copy the rows whose r exceeds `least` to `kept`, move their r likewise, and count them."""
    count = 0
    for t in range(n):
        if resp[j, t] > least:
            resp[j, count] = resp[j, t]
            for i in range(len(tile)):
                kept[i, count] = tile[i, t]
            count += 1
    store(resp, j, count, zeros_for(tile))  # the rest of the last vector weighs nothing
    return count


@block
def add_products(
    left: FloatArray,
    tile: FloatArray,
    n: int,
    means: FloatArray,
    j: int,
    second: FloatArray,
    i: int,
) -> None:
    """second[i + a, :] += Σ left[a] (x - μⱼ)ᵀ for a = 0 to 3, up to the diagonal."""
    for column in range(0, i + PANEL, DEPTH):
        mean = spread(means, j, column)
        s0 = s1 = s2 = s3 = zeros_for(tile)
        for t in range(0, n, width_for(tile) // DEPTH):
            centred = stack(tile, column, t) - mean
            s0 += repeat(left, 0, t) * centred
            s1 += repeat(left, 1, t) * centred
            s2 += repeat(left, 2, t) * centred
            s3 += repeat(left, 3, t) * centred
        add_sums(second, i, column, s0)
        add_sums(second, i + 1, column, s1)
        add_sums(second, i + 2, column, s2)
        add_sums(second, i + 3, column, s3)


@block
def add_dense(
    tile: FloatArray,
    n: int,
    resp: FloatArray,
    means: FloatArray,
    j: int,
    spare: FloatArray,
    first: FloatArray,
    second: FloatArray,
) -> None:
    """first[j] += Σ r (x - μ), and second += Σ r (x - μ)(x - μ)ᵀ."""
    for i in range(0, len(tile), PANEL):
        for a in range(PANEL):
            mean, moment = means[j, i + a], zeros_for(tile)
            for t in range(0, n, width_for(tile)):
                weighted = load(resp, j, t) * (load(tile, i + a, t) - mean)
                store(spare, a, t, weighted)
                moment += weighted
            first[j, i + a] += total(moment)
        add_products(spare, tile, n, means, j, second, i)


@block
def add_narrow(
    tile: FloatArray,
    n: int,
    resp: FloatArray,
    means: FloatArray,
    j: int,
    first: FloatArray,
    second: FloatArray,
) -> None:
    """`add_dense` for one or two features, whose sums all fit the registers."""
    mean0, mean1 = means[j, 0], means[j, 1]
    s0 = s1 = s00 = s10 = s11 = zeros_for(tile)
    for t in range(0, n, width_for(tile)):
        x0, x1 = load(tile, 0, t) - mean0, load(tile, 1, t) - mean1
        weighted = load(resp, j, t) * x0
        s0, s00, s10 = s0 + weighted, s00 + weighted * x0, s10 + weighted * x1
        weighted = load(resp, j, t) * x1
        s1, s11 = s1 + weighted, s11 + weighted * x1
    first[j, 0] += total(s0)
    first[j, 1] += total(s1)
    second[0, 0] += total(s00)
    second[1, 0] += total(s10)
    second[1, 1] += total(s11)


@block
def add_diagonal(
    tile: FloatArray,
    n: int,
    resp: FloatArray,
    means: FloatArray,
    first: FloatArray,
    second: FloatArray,
) -> None:
    """first[j] += Σ rⱼ (x - μⱼ), and second[j] += Σ rⱼ (x - μⱼ)², for all j, in pairs."""
    for i in range(0, len(tile), DEPTH):
        for a in range(0, len(means), 2):
            b = min(a + 1, len(means) - 1)
            mean_a, mean_b = spread(means, a, i), spread(means, b, i)
            first_a = first_b = second_a = second_b = zeros_for(tile)
            for t in range(0, n, width_for(tile) // DEPTH):
                x = stack(tile, i, t)
                centred = x - mean_a
                weighted = repeat(resp, a, t) * centred
                first_a, second_a = first_a + weighted, second_a + weighted * centred
                centred = x - mean_b
                weighted = repeat(resp, b, t) * centred
                first_b, second_b = first_b + weighted, second_b + weighted * centred
            add_sums(first, a, i, first_a)
            add_sums(second, a, i, second_a)
            if b > a:
                add_sums(first, b, i, first_b)
                add_sums(second, b, i, second_b)


@block
def add_pooled(
    tile: FloatArray,
    n: int,
    resp: FloatArray,
    means: FloatArray,
    origin: int,
    spare: FloatArray,
    first: FloatArray,
    second: FloatArray,
) -> None:
    """first[j] += Σ rⱼ (x - μⱼ), and second += Σ e (x - μₒ)ᵀ with e = Σⱼ rⱼ (x - μⱼ).

    Less Σⱼ first[j] (μⱼ - μₒ)ᵀ, that is the pooled scatter, for one matrix product and not k.
    The residual e is small, so rounding grows with the gap between means and not its square.
    """
    for i in range(0, len(tile), PANEL):
        for a in range(PANEL):
            for t in range(0, n, width_for(tile)):
                store(spare, a, t, zeros_for(tile))
            for j in range(len(resp)):
                mean, moment = means[j, i + a], zeros_for(tile)
                for t in range(0, n, width_for(tile)):
                    weighted = load(resp, j, t) * (load(tile, i + a, t) - mean)
                    store(spare, a, t, load(spare, a, t) + weighted)
                    moment += weighted
                first[j, i + a] += total(moment)
        add_products(spare, tile, n, means, origin, second, i)


@block
def finish_pooled(means: FloatArray, origin: int, first: FloatArray, second: FloatArray) -> None:
    """second -= Σⱼ first[j] (μⱼ - μₒ)ᵀ, once `add_pooled` has seen every tile."""
    for j in range(len(means)):
        for a in range(len(second)):
            for b in range(a + 1):
                second[a, b] -= first[j, a] * (means[j, b] - means[origin, b])
