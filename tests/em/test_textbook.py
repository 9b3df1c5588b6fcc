"""Textbook mode is scikit-learn's EM."""

import dask
import dask.array as da
import numpy as np
import pytest
import sklearn.mixture
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import daskgmm
from benchmarks.data import benchmark_data, blobs
from daskgmm import GaussianMixture
from tests.helpers import TYPES, assert_same_fit, chunked, matrices, textbook

X = benchmark_data(1500, 3, 3)[0]


def pair(covariance_type, **options):
    options = textbook(X, 3, covariance_type, **options)
    return GaussianMixture(accelerate=False, **options), sklearn.mixture.GaussianMixture(**options)


@pytest.mark.parametrize("covariance_type", TYPES)
def test_equals_scikit_learn(covariance_type):
    ours, theirs = pair(covariance_type)
    ours.fit(chunked(X, 400)), theirs.fit(X)
    assert ours.n_passes_ == ours.n_iter_ + 1
    for name in (name for name in vars(theirs) if name.endswith("_")):
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name))
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-9, atol=1e-9)
    for method in "predict", "predict_proba", "score_samples", "score", "bic", "aic":
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), rtol=1e-9)
    doubt = -np.log(theirs.predict_proba(X).max(axis=1)).sum()
    assert_allclose(ours.icl(X), theirs.bic(X) + 2 * doubt, rtol=1e-9)


@given(st.lists(st.integers(0, len(X)), max_size=20), st.sampled_from(TYPES))
def test_any_chunking(cuts, covariance_type):
    sizes = tuple(np.diff([0, *sorted(cuts), len(X)]).tolist())
    ours, theirs = pair(covariance_type, tol=1e-2)
    assert_same_fit(ours.fit(da.from_array(X, chunks=(sizes, (1, 2)))), theirs.fit(X))


@pytest.mark.parametrize("scheduler", ["synchronous", "processes"])
def test_schedulers_give_the_same_bits(scheduler):
    expected = GaussianMixture(3, random_state=0).fit(chunked(X))
    with dask.config.set(scheduler=scheduler):
        assert_same_fit(GaussianMixture(3, random_state=0).fit(chunked(X)), expected, 0)


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("mode", ["textbook", "default"])
def test_weight_two_is_the_row_twice(covariance_type, mode):
    weights = np.random.default_rng(0).integers(0, 3, len(X))
    repeated = np.repeat(X, weights, axis=0)

    def make():
        default = GaussianMixture(3, covariance_type=covariance_type, random_state=0)
        return default if mode == "default" else pair(covariance_type)[0]

    weighted, plain = make().fit(chunked(X), sample_weight=weights), make().fit(repeated)
    assert_same_fit(weighted, plain, 1e-7 if mode == "default" else 1e-9)
    assert_allclose(plain.bic(X, sample_weight=weights), plain.bic(repeated))


def test_warm_start_follows_scikit_learn():
    ours, theirs = pair("full", max_iter=2, warm_start=True, tol=1e-9)
    for _ in range(3):
        with pytest.warns(ConvergenceWarning):
            ours.fit(X)
        with pytest.warns(ConvergenceWarning):
            theirs.fit(X)
        assert_same_fit(ours, theirs)
        assert not ours.converged_
    with pytest.raises(ValueError, match="warm_start=False"):
        ours.set_params(n_components=2, means_init=None, weights_init=None, precisions_init=None)
        ours.fit(X)


def test_no_iterations_leave_the_start():
    model = pair("full", max_iter=0)[0].fit(X)
    assert_allclose(model.means_, X[:3])
    assert (model.n_iter_, model.n_passes_, model.converged_) == (0, 1, False)


@pytest.mark.parametrize("init", ["kmeans", "k-means++", "random", "random_from_data"])
def test_classic_starts_on_sorted_rows(init):
    rows, labels = blobs()
    model = GaussianMixture(3, init_params=init, n_init=6, random_state=0)
    model.fit(chunked(rows[np.argsort(labels)]))
    assert_allclose(model.means_, [[0, 0], [4, 12], [11, 1]], atol=0.15)
    assert model.n_passes_ <= 4


def test_given_means_keep_their_order():
    means = [[11, 1], [0, 0], [4, 12]]
    assert_allclose(GaussianMixture(3, means_init=means).fit(blobs()[0]).means_, means, atol=0.15)


@pytest.mark.parametrize("covariance_type", TYPES)
def test_sample(covariance_type):
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X)
    lazy = model.sample(90_000, chunks=20_000)
    assert lazy[0].chunks == ((20_000,) * 4 + (10_000,), (3,))
    rows, labels = dask.compute(*lazy)
    assert (rows == model.sample(90_000, chunks=20_000)[0].compute()).all()
    assert len(np.unique(rows[:, 0])) == len(rows)
    assert len(set(labels[:100])) == 3
    assert_allclose(np.bincount(labels) / len(labels), model.weights_, atol=0.01)
    for j, covariance in enumerate(matrices(model)):
        assert_allclose(rows[labels == j].mean(axis=0), model.means_[j], atol=0.05)
        assert_allclose(np.cov(rows[labels == j].T), covariance, atol=0.08)
    assert (np.diff(model.sample(50)[1]) >= 0).all()


@pytest.mark.filterwarnings("ignore::UserWarning")  # the checks' tiny tables earn warnings
@parametrize_with_checks(
    [
        daskgmm.GaussianMixture(),
        daskgmm.BayesianGaussianMixture(),
        daskgmm.GaussianMixtureSearch((1, 2), covariance_type=("full", "diag")),
        daskgmm.GMMClassifier(),
        daskgmm.GMMOutlierDetector(),
        daskgmm.GMMFeatureSplitter(),
    ]
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)
