"""The M-step's building blocks: Σ r, Σ r (x - μ) and Σ r (x - μ)(x - μ)ᵀ for a tile of rows.

`resp[j]` holds component j's weighted responsibilities. Matrices get their lower triangle only.
"""

from __future__ import annotations

from daskgmm._kernels.compiled.bits import NOT_NEGATIVE, WORD, bits_at_most, list_bits
from daskgmm._kernels.compiled.compiler import block
from daskgmm._kernels.compiled.vectors import (
    DEPTH,
    add_sums,
    load,
    load_register,
    repeat,
    spread,
    stack,
    store,
    total,
    where_less,
    width_for,
    zero_register,
    zeros_for,
)
from daskgmm._kernels.layout import PANEL
from daskgmm._types import FloatArray, IntArray


@block
def row_sum(resp: FloatArray, n: int, j: int) -> float:
    """Σ r"""
    weight = zeros_for(resp)
    for t in range(0, n, width_for(resp)):
        weight += load(resp, j, t)
    return total(weight)


@block
def add_weights(resp: FloatArray, n: int, weight: FloatArray) -> None:
    for j in range(len(weight)):
        weight[j] += row_sum(resp, n, j)


@block
def list_significant(
    resp: FloatArray, n: int, weights: FloatArray, share: float, negligible: float, places: IntArray
) -> int:
    """List the rows whose w r is not negligible beside `share`, which is Σ w r, and count them.

    A row of small weight may lie so far out that it matters, so it is compared with a tile of its
    own weight instead. The first rows of `resp` and `weights` hold w r and w.
    """
    count, step = 0, width_for(resp)
    for start in range(0, n, WORD):
        bits = 0
        for t in range(start, min(start + WORD, n), step):
            own = load(weights, 0, t) * float(n)
            least = where_less(own, share, own, share) * negligible
            bits |= bits_at_most(least, load(resp, 0, t)) << (t - start)
        count = list_bits(bits, start, places, count)
    return count


@block
def take_columns(tile: FloatArray, places: IntArray, out: FloatArray) -> None:
    """`out[:, : len(places)] = tile[:, places]`, for a tile of whole panels."""
    for i in range(0, len(tile), PANEL):
        for p in range(len(places)):
            t = places[p] & NOT_NEGATIVE
            a, b, c, d = tile[i, t], tile[i + 1, t], tile[i + 2, t], tile[i + 3, t]
            out[i, p], out[i + 1, p], out[i + 2, p], out[i + 3, p] = a, b, c, d


@block
def add_products(
    left: FloatArray, tile: FloatArray, n: int, mean: FloatArray, second: FloatArray, i: int
) -> None:
    """second[i + a, :] += Σ left[a] (x - μ)ᵀ for a = 0 to 3, up to the diagonal."""
    for column in range(0, i + PANEL, DEPTH):
        centre = spread(mean, 0, column)
        s0 = s1 = s2 = s3 = zeros_for(tile)
        for t in range(0, n, width_for(tile) // DEPTH):
            centred = stack(tile, column, t) - centre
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
    mean: FloatArray,
    spare: FloatArray,
    first: FloatArray,
    second: FloatArray,
) -> None:
    """first += Σ r (x - μ), and second += Σ r (x - μ)(x - μ)ᵀ, for one component.

    Its r and μ are the first rows of `resp` and `mean`.
    """
    for i in range(0, len(tile), PANEL):
        for a in range(PANEL):
            centre, moment = mean[0, i + a], zeros_for(tile)
            for t in range(0, n, width_for(tile)):
                weighted = load(resp, 0, t) * (load(tile, i + a, t) - centre)
                store(spare, a, t, weighted)
                moment += weighted
            first[i + a] += total(moment)
        add_products(spare, tile, n, mean, second, i)


@block
def add_narrow(
    tile: FloatArray,
    n: int,
    d: int,
    resp: FloatArray,
    mean: FloatArray,
    first: FloatArray,
    second: FloatArray,
) -> None:
    """`add_dense` for up to four features, two rows of the matrix at a time, all in registers."""
    m0, m1, m2, m3 = mean[0, 0], mean[0, 1], mean[0, 2], mean[0, 3]
    for a in range(0, d, 2):
        ma, mb = (m2, m3) if a else (m0, m1)
        sa = sb = saa = sba = sbb = sa0 = sa1 = sb0 = sb1 = zero_register(tile)
        for t in range(0, n, width_for(tile) // DEPTH):
            r = load_register(resp, 0, t)
            xa, xb = load_register(tile, a, t) - ma, load_register(tile, a + 1, t) - mb
            wa, wb = r * xa, r * xb
            sa, sb, saa, sba, sbb = sa + wa, sb + wb, saa + wa * xa, sba + wb * xa, sbb + wb * xb
            if a:
                x0, x1 = load_register(tile, 0, t) - m0, load_register(tile, 1, t) - m1
                sa0, sa1, sb0, sb1 = sa0 + wa * x0, sa1 + wa * x1, sb0 + wb * x0, sb1 + wb * x1
        first[a] += total(sa)
        first[a + 1] += total(sb)
        second[a, a] += total(saa)
        second[a + 1, a] += total(sba)
        second[a + 1, a + 1] += total(sbb)
        if a:
            second[2, 0] += total(sa0)
            second[2, 1] += total(sa1)
            second[3, 0] += total(sb0)
            second[3, 1] += total(sb1)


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
        add_products(spare, tile, n, means[origin:], second, i)
