"""The cuts that split each cluster in a round."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from daskgmm._em.e_step import SparseResponsibilities
from daskgmm._starts.cuts import ClusterRows, across_longest_axis, across_random_axis, around_core


def cluster_rows(points, labels, scores=0.0):
    n = len(points)
    resp = SparseResponsibilities(None, np.zeros(n) + scores, np.arange(n), labels, np.ones(n))
    return ClusterRows(points, resp, labels.max() + 1)


@pytest.mark.parametrize("seed", range(4))
def test_the_longest_axis_parts_two_groups_in_each_cluster(seed):
    rng = np.random.default_rng(seed)
    labels, groups = rng.integers(3, size=900), rng.integers(2, size=900)
    points = rng.normal(size=(900, 6)) + 50 * labels[:, None]
    points[np.arange(900), labels] += 12 * groups
    sides = across_longest_axis(cluster_rows(points, labels), rng) > 0
    for cluster in range(3):
        assert (sides == groups)[labels == cluster].mean() in (0, 1)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_cut_counts_narrow_columns_like_wide_ones_and_constants_not_at_all(seed):
    rng = np.random.default_rng(seed)
    points, labels = rng.normal(size=(600, 4)), rng.integers(2, size=600)
    places = [
        across_random_axis(cluster_rows(points * units + 0.1, labels), np.random.default_rng(seed))
        for units in ([1, 1, 1, 0], [1000, 1, 0.001, 1e-15])
    ]
    np.testing.assert_allclose(*places, atol=1e-6)
    assert 0.4 < (places[0] > 0).mean() < 0.6


@pytest.mark.parametrize("seed", range(4))
def test_only_a_cluster_with_heavy_tails_is_cut_around_its_core(seed):
    rng = np.random.default_rng(seed)
    labels, groups = np.arange(2000) // 1000, rng.integers(2, size=2000)
    points = rng.normal(size=(2000, 8))
    points[:1000] *= np.where(groups[:1000, None], 1, 10)
    points[1000:, 0] += 12 * groups[1000:]
    scores = [
        multivariate_normal(x.mean(axis=0), np.cov(x.T)).logpdf(x) for x in np.split(points, 2)
    ]
    sides = around_core(cluster_rows(points, labels, np.concatenate(scores)), rng) > 0
    assert (sides == groups)[:1000].mean() > 0.9
    assert (sides == groups)[1000:].mean() in (0, 1)
