"""Valleys and trees, against closed forms and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, is_monotonic, is_valid_linkage
from scipy.spatial.distance import mahalanobis
from scipy.stats import norm
from sklearn.metrics import adjusted_rand_score

from daskgmm import GaussianMixture
from daskgmm._clustering.hierarchy import cut, lifetimes, link
from daskgmm._clustering.valleys import Valleys, separations
from daskgmm._types import Rows
from tests.helpers import frame, matrices


def test_the_valley_between_two_equal_gaussians_has_its_true_depth():
    model = GaussianMixture(2)
    model.weights_, model.means_, model.covariances_ = [0.5, 0.5], [[0], [6]], [[[1]], [[1]]]
    valleys = Valleys.along_rows(model._mixture(), Rows(np.linspace(-3, 9, 6001)[:, None]))
    assert valleys.peaks == pytest.approx(np.log(norm.pdf(0) / 2), abs=1e-4)
    assert valleys.saddles[0, 1] == pytest.approx(norm.logpdf(3), abs=0.01)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_separations_are_mahalanobis_distances(covariance_type):
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(frame()[0])
    found, covariances = separations(model._mixture()), matrices(model)
    for i, j in np.ndindex(3, 3):
        precision = np.linalg.inv((covariances[i] + covariances[j]) / 2)
        assert found[i, j] == pytest.approx(mahalanobis(*model.means_[[i, j]], precision))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(2, 25), st.integers(0, 1000), st.sampled_from([0, 30, 200]))
def test_every_cut_is_scipys(k, seed, min_rows):
    rng = np.random.default_rng(seed)
    sizes, saddles = rng.dirichlet(np.ones(k)), -rng.integers(0, 6, (k, k)).astype(float)
    valleys = Valleys(sizes, -rng.integers(0, 3, k).astype(float), np.minimum(saddles, saddles.T))
    linkage = link(valleys, 1000, min_rows)
    assert is_valid_linkage(linkage)
    assert is_monotonic(linkage)
    assert linkage[-1, 3] == k
    for n in range(1, k + 1):
        clusters = cut(linkage, n, sizes)
        assert adjusted_rand_score(clusters, fcluster(linkage, n, "maxclust")) == 1
        assert (np.diff(np.bincount(clusters, sizes)) <= 0).all()
        if n > 1 and linkage[k - n, 2] > 1e-6:
            assert 1000 * np.bincount(clusters, sizes).min() >= min_rows


def test_a_lifetime_is_the_log_ratio_of_two_heights():
    linkage = np.array([[0, 1, 1.0, 2], [2, 3, 8.0, 2], [4, 5, 10.0, 4]])
    np.testing.assert_allclose(lifetimes(linkage, 2.0, 5), np.log([1, 1, 10 / 8, 8 / 2, 1, 1]))
