"""The public attributes are the model: they may be set by hand, and none goes stale."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from sklearn.base import clone

import daskgmm
from benchmarks.data import blobs
from daskgmm import GaussianMixture, GaussianMixtureSearch, GMMOutlierDetector
from tests.helpers import TYPES, assert_same_fit, chunked, matrices

X, LABELS = blobs(sizes=(200, 200, 200), sds=[[1, 2], [2, 1], [1, 1]])
TILTED = X @ [[1, 0.6], [0, 1]]


def by_hand(fitted, names, **changed):
    model = GaussianMixture(3, covariance_type=fitted.covariance_type, random_state=0)
    for name in "weights_", "means_", *names:
        setattr(model, name, changed.get(name, getattr(fitted, name)))
    return model


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize(
    "names", [["covariances_"], ["precisions_cholesky_"], ["covariances_", "precisions_cholesky_"]]
)
def test_a_model_set_by_hand(covariance_type, names, tmp_path):
    fitted = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(TILTED)
    lower = {}
    if covariance_type in ("full", "tied"):
        lower["precisions_cholesky_"] = np.linalg.cholesky(fitted.precisions_)
    parts = zip(fitted.weights_, fitted.means_, matrices(fitted), strict=True)
    truth = np.log(sum(w * multivariate_normal(m, c).pdf(TILTED) for w, m, c in parts))

    for model in by_hand(fitted, names), by_hand(fitted, names, **lower):
        model.save(tmp_path / "model")
        for each in model, daskgmm.load(tmp_path / "model"), model.to_sklearn():
            assert_allclose(each.score_samples(TILTED), truth)
        assert_allclose(model.bic(chunked(TILTED)), fitted.bic(TILTED))
        assert_allclose(model.sample(9)[0], fitted.sample(9)[0])
        assert_allclose(model.summary().x1_sd, fitted.summary().x1_sd)


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("name", ["weights_", "means_", "precisions_cholesky_"])
def test_attributes_that_do_not_fit_together(covariance_type, name):
    model = GaussianMixture(3, covariance_type=covariance_type, random_state=0).fit(X)
    setattr(model, name, getattr(model, name)[:-1])
    with pytest.raises(ValueError, match="should have the shape"):
        model.predict_proba(X)


def test_a_component_of_weight_zero_gets_no_row():
    model = GaussianMixture(2, random_state=0).fit(blobs(0, (50, 50), [[0], [100]])[0])
    model.weights_ = np.array([0.0, 1.0])
    assert model.predict_proba([[0.0]]).tolist() == [[0, 1]]


def test_partial_fit_continues_from_covariances_set_by_hand():
    model = GaussianMixture(3, random_state=0).fit(X)
    model.covariances_, model.precisions_cholesky_ = (
        4 * model.covariances_,
        model.precisions_cholesky_ / 2,
    )
    expected = model.covariances_
    assert_allclose(model.partial_fit(X[:1]).covariances_, expected, atol=0.2)


@pytest.mark.filterwarnings("ignore:In the fitted mixture", "ignore:The best n_components")
@pytest.mark.parametrize("n", [2000, 140_000])
def test_a_detector_reports_the_model_that_it_kept(n):
    rows = np.random.default_rng(0).normal(size=(n, 3))
    rows[0] += 1000
    template = GaussianMixtureSearch((2, 3), covariance_type="full")
    search = GMMOutlierDetector(mixture=template, random_state=0).fit(rows).gmm_
    best = search.best_estimator_
    assert search.best_params_["n_components"] == best.n_components == len(best.weights_)
    assert abs(best.means_).max() < 10
    assert_allclose(best.lower_bound_, best.score(rows))
    row = search.results_[search.results_.n_components == best.n_components]
    assert_allclose(row.bic, search.bic(rows))


@pytest.mark.parametrize(("n", "novelty"), [(600, False), (600, True), (140_000, False)])
def test_the_default_detectors_mixtures_report_their_own_likelihood(n, novelty):
    rows = np.random.default_rng(0).standard_t(3, size=(n, 2))
    for mixture in GMMOutlierDetector(novelty=novelty, random_state=0).fit(rows).gmms_:
        assert mixture.n_components == len(mixture.weights_)
        assert mixture.weight_seen_ == n
        assert_allclose(mixture.lower_bound_, mixture.score(rows))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "kind", [daskgmm.GMMClassifier, daskgmm.GMMFeatureSplitter, GMMOutlierDetector]
)
def test_a_fit_changes_no_parameter(kind):
    model = kind(mixture=GaussianMixtureSearch((1, 5, 40), covariance_type="diag"), random_state=0)
    before = clone(model).get_params()
    after = model.fit(X[:30], LABELS[:30]).get_params()
    assert not hasattr(after.pop("mixture"), "best_estimator_")
    assert after == {name: value for name, value in before.items() if name != "mixture"}


def test_a_refit_forgets_the_last_fit():
    model = GaussianMixture(3, random_state=0).fit(X).set_params(covariance_type="diag")
    assert model.predict_proba(X).shape == (600, 3)
    assert_same_fit(model.fit(TILTED), clone(model).fit(TILTED), 0)


def test_a_lazy_result_keeps_the_model_of_its_call():
    rows = np.random.default_rng(0).normal(size=(200, 2))
    model = GaussianMixture(2, random_state=0).fit(rows)
    lazy, eager = model.score_samples(chunked(rows, 100)), model.score_samples(rows)
    model.means_ += 6
    assert_allclose(lazy.compute(), eager)
