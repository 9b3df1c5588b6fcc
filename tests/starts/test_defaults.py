"""`GaussianMixture(k).fit(X)` is right with nothing else set."""

import warnings

import numpy as np
import pytest
import sklearn.mixture
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import ortho_group
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

from benchmarks.data import HARD_CASES, Case, benchmark_data, blobs
from daskgmm import GaussianMixture
from tests.helpers import TYPES, chunked, matrices

WARNED = {"a sentinel value": "only 1 row", "a constant column": "Column 1 is constant"}


def fit(X, k, seed=0, **options):
    return GaussianMixture(k, random_state=seed, **options).fit(X)


def optimum(X, means):
    options = {"accelerate": False, "reg_covar": 1e-12, "tol": 1e-10, "max_iter": 9999}
    return GaussianMixture(len(means), means_init=means, **options).fit(X).lower_bound_


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases(name, seed, recwarn):
    case = HARD_CASES[name](seed)
    model = fit(chunked(case.X, 1000), case.k, seed, covariance_type=case.covariance_type)
    assert case.solved_by(model)
    assert [WARNED[name] in str(each.message) for each in recwarn] == [True] * (name in WARNED)
    found = model.predict(case.X)
    for cluster in range(case.labels.max() + 1):
        own = case.labels == cluster
        variances = matrices(model)[np.bincount(found[own]).argmax()].diagonal()
        varying = case.X.std(axis=0) > 0
        assert_allclose(variances[varying], case.X[own].var(axis=0)[varying], rtol=0.1)


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("name", ["tilted clusters", "an unrelated flag", "mixed scales"])
def test_units_and_origins_change_no_label(name, covariance_type):
    case = HARD_CASES[name](0)
    units = 1e-4 if covariance_type == "spherical" else [1e-4, 1e5]
    labels = [
        fit(X, case.k, covariance_type=covariance_type).predict(X)
        for X in (case.X, (case.X + 1000) * units)
    ]
    assert (labels[0] == labels[1]).all()


@given(st.integers(0, 99), st.integers(-9, 9), st.booleans())
def test_one_component_is_the_sample_mean_and_covariance(seed, power, integers):
    X = benchmark_data(200, 3, 2, seed=seed)[0]
    X = (X.round() if integers else X) * 10.0**power
    model = fit(chunked(X, 70), 1)
    assert_allclose(model.means_[0], X.mean(axis=0), atol=1e-12 * X.std())
    assert_allclose(model.covariances_[0], np.cov(X.T, bias=True), atol=1e-8 * X.var())


@pytest.mark.parametrize(
    ("covariance_type", "published"),
    list(zip(TYPES, (-180.1858, -256.3547, -307.1808, -384.3168), strict=True)),
)
def test_iris_reaches_mclusts_likelihood(covariance_type, published):
    X = load_iris().data
    for seed in range(3):
        assert 150 * fit(X, 3, seed, covariance_type=covariance_type).score(X) > published - 0.01


def test_slow_convergence():
    X = blobs(sizes=(16_000, 4000), centres=[[0], [2]])[0]
    assert (optimum(X, [[0], [2]]) - fit(X, 2).score(X)) * len(X) < 0.1


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("shape", ["random", "standard_normal", "standard_exponential"])
def test_no_less_likely_than_scikit_learn(shape, covariance_type):
    X = getattr(np.random.default_rng(0), shape)((1500, 2))
    theirs = sklearn.mixture.GaussianMixture(5, covariance_type=covariance_type, random_state=0)
    ours = fit(X, 5, covariance_type=covariance_type, log_features=[])
    assert ours.score(X) > theirs.fit(X).score(X) - 1e-4


@pytest.mark.parametrize(("separation", "most_passes"), [(4, 5), (1, 10)])
def test_few_passes_on_sorted_rows(separation, most_passes):
    X, means = benchmark_data(600_000, 8, 8, separation)
    model = fit(chunked(X[X[:, 0].argsort()], 50_000), 8)
    assert model.converged_
    assert model.n_passes_ <= most_passes
    assert_allclose(model.lower_bound_, model.score(X), rtol=1e-12)
    assert model.lower_bound_ > optimum(X, means) - 1e-5
    assert (np.diff(model.lower_bounds_) >= 0).all()


@pytest.mark.parametrize("rare", [200, 20])
@pytest.mark.parametrize("seed", range(3))
def test_a_rare_group_in_the_last_partition(rare, seed):
    X, labels = blobs(seed, (1_000_000, 1_000_000, rare), [[0, 0], [10, 0], [-1, 12]])
    model = fit(chunked(X[np.argsort(labels == 2, kind="stable")], 100_000), 3, seed)
    assert_allclose(model.weights_[0] * len(X), rare, atol=0.5)


@pytest.mark.parametrize("seed", range(4))
def test_a_spare_component_does_not_sit_on_repeated_rows(seed):
    X = blobs(seed)[0]
    X[:6] = X[0]
    assert np.linalg.eigvalsh(fit(X, 4, seed).covariances_).min() > 1e-3


@pytest.mark.parametrize("decimals", [2, 12])
def test_a_component_on_one_value_is_named(decimals):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((3000, 1)) < 0.3, 0, rng.normal(50, 10, (3000, 1)).round(decimals))
    with pytest.warns(UserWarning, match=r"component 0 all have the value 0 in column 0\b"):
        model = fit(X, 2)
    assert_allclose(model.weights_[0], (X == 0).mean())


def test_uneven_levels_get_no_spike():
    X, labels = blobs(sizes=(1500, 1500), centres=[[0], [8]])
    doses = np.random.default_rng(0).choice([1, 2.5, 4.2, 7], len(X))
    assert (fit(np.c_[X, doses], 2).predict(np.c_[X, doses]) == labels).mean() > 0.99


def test_too_few_rows_for_full_covariances():
    with pytest.warns(UserWarning, match="too few for a full covariance"):
        fit(np.random.default_rng(0).normal(size=(60, 50)), 2)


def test_a_fit_that_did_not_converge_says_so():
    with pytest.warns(ConvergenceWarning):
        assert not fit(blobs()[0], 3, max_iter=1).converged_


@pytest.mark.parametrize(("d", "size"), [(10, 28), (20, 35), (30, 68)])
def test_a_small_tight_cluster_takes_no_ordinary_rows(d, size):
    rows = np.random.default_rng(0).normal(size=(2000, d))
    rows[:size] = 6 + 0.05 * rows[:size]
    labels = GaussianMixture(2, random_state=0).fit_predict(rows)
    assert (labels == (np.arange(2000) < size)).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rows_a_cluster", [60, 110, 180])
def test_full_covariances_on_few_rows_for_their_columns(rows_a_cluster, seed):
    centres = np.random.default_rng(seed).normal(size=(4, 100))
    X, labels = blobs(seed, (rows_a_cluster,) * 4, centres)
    with warnings.catch_warnings(action="ignore"):  # of those few rows
        assert Case(X, labels, 4).solved_by(GaussianMixture(4, random_state=seed).fit(X))


@pytest.mark.parametrize(("d", "rows_a_cluster"), [(50, 300), (50, 1000), (100, 2000)])
def test_close_clusters_in_many_columns(d, rows_a_cluster):
    X, labels = blobs(
        0, (rows_a_cluster,) * 4, 4.5 * np.eye(4, d) @ ortho_group.rvs(d, random_state=0)
    )
    assert adjusted_rand_score(labels, GaussianMixture(4, random_state=0).fit_predict(X)) > 0.95


@pytest.mark.parametrize("decimals", [9, 0])
@pytest.mark.parametrize(("k", "n_noise"), [(10, 10), (3, 30)])
def test_clusters_along_one_column_beside_columns_of_noise(k, n_noise, decimals):
    X, labels = blobs(0, (300,) * k, 8 * np.arange(k)[:, None] * np.eye(1, 1 + n_noise))
    assert adjusted_rand_score(labels, fit(X.round(decimals), k).predict(X)) > 0.98


@pytest.mark.parametrize("covariance_type", ["full", "tied", "factor"])
@pytest.mark.parametrize(("k", "d"), [(3, 50), (8, 40)])
def test_wide_clusters_that_the_same_factors_stretch(k, d, covariance_type):
    rng = np.random.default_rng(0)
    X, labels = blobs(0, (500,) * k, rng.normal(size=(k, d)))
    X += rng.normal(size=(len(X), 3)) @ rng.normal(size=(3, d))
    assert adjusted_rand_score(labels, fit(X, k, covariance_type=covariance_type).predict(X)) > 0.98
