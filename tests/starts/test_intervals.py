"""The start of a column that is split."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import sklearn.mixture
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from benchmarks.data import blobs
from daskgmm import GMMFeatureSplitter
from daskgmm._starts.intervals import _cheapest_cuts


@given(st.integers(1, 5), st.integers(5, 9), st.integers(0, 999))
def test_the_cuts_are_the_cheapest_of_all(k, n, seed):
    costs = np.where(np.tri(n, k=-1), np.inf, np.random.default_rng(seed).normal(size=(n, n)))

    def total(cuts):
        return sum(costs[first, end - 1] for first, end in pairwise([0, *cuts, n]))

    assert tuple(_cheapest_cuts(costs, k)) == min(combinations(range(1, n), k - 1), key=total)


@pytest.mark.parametrize(
    ("sizes", "centres", "sds"),
    [
        ((4500, 250, 250), (0, 8, 14), (1, 1, 1)),
        ((1000, 1000, 1000), (0, 0.5, 10), (0.05, 0.05, 3)),
        ((1000, 1000, 30), (0, 6, 1e9), (1, 1, 1)),
    ],
)
def test_unequal_modes_reach_the_optimum_nearest_the_truth(sizes, centres, sds):
    centres, sds = np.array(centres)[:, None], np.array(sds)[:, None]
    rows, _ = blobs(3, sizes, centres, sds)
    truth = sklearn.mixture.GaussianMixture(
        3, means_init=centres, precisions_init=sds[:, None] ** -2.0, tol=1e-8, random_state=0
    ).fit(rows)
    (found,) = GMMFeatureSplitter(3).fit(rows).gmms_.values()
    assert_allclose(found.means_, truth.means_, atol=0.01)
