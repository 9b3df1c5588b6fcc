"""The clusterer finds the clusters that were made, and no others."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris, load_wine, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score

from daskgmm import GMMClusterer
from tests.helpers import with_holes

CLOUDS = {
    "uniform": lambda rng, shape: rng.random(shape),
    "correlated": lambda rng, shape: rng.normal(size=shape) + rng.normal(size=(shape[0], 1)),
    "skewed": lambda rng, shape: rng.lognormal(rng.normal(0, 0.5, (shape[0], 1)), 0.8, shape),
    "heavy-tailed": lambda rng, shape: rng.standard_t(3, shape),
    "counts": lambda rng, shape: rng.poisson(2, shape),
}


def fit(X, *arguments, **options):
    return GMMClusterer(*arguments, **{"random_state": 0} | options).fit(X)


def gaussians(centres, sizes, seed=0):
    labels = np.repeat(range(len(centres)), sizes)
    return np.random.default_rng(seed).normal(np.array(centres, float)[labels]), labels


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n", [300, 3000])
def test_moons_and_rings(seed, n):
    moons = make_moons(n, noise=0.07, random_state=seed)
    for X, truth in moons, make_circles(n, noise=0.05, factor=0.45, random_state=seed):
        model = fit(X, random_state=seed)
        assert model.n_clusters_ == 2
        assert adjusted_rand_score(truth, model.labels_) > 0.98


@pytest.mark.parametrize("shape", [(400, 2), (5000, 2), (1000, 5), (400, 24)])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_one_cloud_is_one_cluster(cloud, shape):
    model = fit(CLOUDS[cloud](np.random.default_rng(1), shape))
    assert model.n_clusters_ == model.cuts_["n_clusters"][0] == 1


def test_heavy_weights_invent_no_clusters():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(600, 4)), 500 * rng.lognormal(size=600)
    assert GMMClusterer(random_state=0).fit(X, sample_weight=weights).n_clusters_ == 1


def test_overlapping_gaussians_are_their_own_clusters():
    X, _ = gaussians([[0, 0], [3.6, 0], [0, 20]], 1000)
    model = fit(X)
    assert model.n_clusters_ == model.gmm_.n_components == 3
    np.testing.assert_allclose(model.weights_, 1 / 3, atol=0.02)


def test_a_given_count_parts_gaussians_that_cross():
    X, truth = gaussians([[0, 0], [0, 0]], 500)
    X *= np.where(truth[:, None], [10, 0.2], [0.2, 10])
    assert adjusted_rand_score(truth, fit(X, 2).labels_) > 0.85


def test_real_tables():
    X, truth = load_iris(return_X_y=True)
    assert adjusted_rand_score(truth, fit(X, 3).labels_) > 0.85
    X, truth = load_wine(return_X_y=True)
    assert adjusted_rand_score(truth, fit(X).labels_) > 0.7


def test_dozens_of_clusters_in_a_hundred_columns():
    X, truth = gaussians(np.random.default_rng(1).normal(size=(30, 100)), 100)
    model = fit(X)
    assert model.n_clusters_ == 30
    assert adjusted_rand_score(truth, model.labels_) > 0.99


def test_more_clusters_than_the_first_mixture_has_room_for():
    X, truth = gaussians([[14 * i, 14 * j] for i in range(7) for j in range(7)], 30)
    assert adjusted_rand_score(truth, fit(X).labels_) > 0.98


def test_units_do_not_matter():
    X, _ = make_moons(600, noise=0.07, random_state=0)
    model, other = fit(X), fit(X * [1e-4, 1e5] + [3, -1e6])
    np.testing.assert_array_equal(model.labels_, other.labels_)
    pd.testing.assert_frame_equal(model.cuts_, other.cuts_, rtol=0.01)


def test_rows_with_missing_values_join_no_clusters():
    X, truth = make_circles(2000, noise=0.04, factor=0.45, random_state=0)
    model = fit(with_holes(X, 0.15), missing="marginalize")
    assert adjusted_rand_score(truth, model.predict(X)) > 0.98


def test_an_unrelated_category_splits_no_shape():
    X, truth = make_moons(1500, noise=0.06, random_state=0)
    table = pd.DataFrame(X).assign(shop=np.random.default_rng(0).choice(list("abc"), 1500))
    assert adjusted_rand_score(truth, fit(table).labels_) > 0.98


def test_categories_alone():
    rng, truth = np.random.default_rng(0), np.arange(900) % 3
    answers = np.where(rng.random((900, 6)) < 0.85, truth[:, None], rng.integers(3, size=(900, 6)))
    assert adjusted_rand_score(truth, fit(pd.DataFrame(answers).astype("category")).labels_) > 0.95
    assert fit(pd.DataFrame(rng.permuted(answers, axis=0)).astype("category")).n_clusters_ == 1


@pytest.mark.parametrize(("size", "expected"), [("auto", 3), (20, 3), (60, 2), (0.05, 2), (900, 1)])
def test_min_cluster_size(size, expected):
    X, _ = gaussians([[0, 0], [12, 0], [0, 12]], [600, 570, 30])
    assert fit(X, min_cluster_size=size).n_clusters_ == expected


def test_a_small_far_group_joins_its_nearest_cluster():
    X, truth = gaussians([[0, 0], [12, 0], [200, 0]], [300, 300, 30])
    labels = fit(X, 2, min_cluster_size=100).labels_
    assert adjusted_rand_score(truth > 0, labels) == 1


def test_a_given_count_may_be_that_of_the_distinct_rows():
    truth = np.arange(90) % 3
    assert adjusted_rand_score(truth, fit(np.eye(3)[truth, :2], 3).labels_) == 1


def test_a_deep_gap_outranks_a_shallow_dip_among_many_rows():
    X, truth = gaussians([[0, 0], [3, 0], [0, 7]], [7000, 7000, 150])
    X[:, 0] = np.sinh(X[:, 0] / 4)
    assert adjusted_rand_score(truth == 2, fit(X, 2).labels_) > 0.95


@pytest.mark.parametrize("share", [0, 0.1, 0.4])
def test_noise_takes_the_scattered_rows(share):
    X, truth = make_moons(1500, noise=0.05, random_state=0)
    scattered = np.random.default_rng(0).uniform([-2, -2], [3, 2.5], (int(1500 * share), 2))
    model = fit(np.vstack([X, scattered]), noise=True)
    assert model.n_clusters_ == 2
    assert adjusted_rand_score(truth, model.labels_[:1500]) > 0.93
    assert (model.labels_[1500:] == -1).sum() >= 0.75 * len(scattered)
    assert model.summary()["weight"].sum() == pytest.approx(1)


def test_groups_of_groups_list_both_counts():
    X, truth = gaussians([[40 * i, 5 * j] for i in range(3) for j in range(2)], 300)
    model = fit(X)
    assert set(model.cuts_["n_clusters"][:2]) == {3, 6}
    assert model.cuts_["strength"].is_monotonic_decreasing
    assert adjusted_rand_score(truth // 2, model.set_n_clusters(3).labels_) == 1
    assert adjusted_rand_score(truth, model.set_n_clusters(6).labels_) > 0.95
