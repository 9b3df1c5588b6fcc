"""Mixtures of factor analysers, against SciPy, scikit-learn and the dense Gaussian's formulas."""

import tracemalloc

import dask
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.decomposition import FactorAnalysis
from sklearn.metrics import adjusted_rand_score

import daskgmm
from daskgmm import GaussianMixture, GaussianMixtureSearch, plot
from daskgmm._components.factor.component import FactorAnalyzer
from daskgmm._components.factor.moments import FactorMoments
from daskgmm._components.factor.parameters import Factors
from daskgmm._types import Rows
from tests.helpers import with_holes


def analysers(k, d, q, seed=0, apart=3.0, noise=1.0):
    rng = np.random.default_rng(seed)
    means, loadings = apart * rng.normal(size=(k, d)), rng.normal(size=(k, q, d))
    return Factors(means, loadings, noise * rng.uniform(0.1, 0.6, (k, d)))


def drawn(own, n, seed=0):
    rng, (k, q, d) = np.random.default_rng(seed), own.loadings.shape
    labels = rng.integers(k, size=n)
    common = np.einsum("nq,nqd->nd", rng.normal(size=(n, q)), own.loadings[labels])
    unique = rng.normal(size=(n, d)) * np.sqrt(own.uniquenesses[labels])
    return own.means[labels] + common + unique, labels


def by_hand(own):
    model = GaussianMixture(len(own.means), covariance_type="factor", missing="marginalize")
    model.weights_, model.means_ = np.full(len(own.means), 1 / len(own.means)), own.means
    model.loadings_, model.uniquenesses_ = own.loadings.mT, own.uniquenesses
    return model


def dense(model):
    diagonals = model.uniquenesses_[:, None] * np.eye(model.means_.shape[1])
    return model.loadings_ @ model.loadings_.mT + diagonals


def joint(model, X):
    parts = zip(model.means_, dense(model), strict=True)
    logs = [multivariate_normal(mean, covariance).logpdf(X) for mean, covariance in parts]
    return np.transpose(logs) + np.log(model.weights_)


def factor(k=4, q=2, **parameters):
    return GaussianMixture(k, covariance_type="factor", n_factors=q, random_state=0, **parameters)


TRUTH = analysers(4, 14, 2)
X, LABELS = drawn(TRUTH, 3000)
BEST = by_hand(TRUTH).score(X)


@pytest.fixture(scope="module")
def fitted():
    return factor().fit(X)


def test_it_recovers_the_model(fitted):
    assert adjusted_rand_score(LABELS, fitted.predict(X)) == 1
    assert fitted.loadings_.shape == (4, 14, 2)
    assert fitted.score(X) > BEST
    order = np.argsort(TRUTH.means[:, 0])
    assert_allclose(fitted.uniquenesses_, TRUTH.uniquenesses[order], rtol=0.35)
    assert_allclose(fitted.lower_bound_, fitted.score(X), rtol=1e-12)
    n_parameters = 4 * (14 + 14 * 2 - 1 + 14) + 3
    assert_allclose(fitted.aic(X), -2 * len(X) * fitted.score(X) + 2 * n_parameters)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    k=st.integers(1, 12),
    d=st.integers(2, 40),
    q=st.integers(1, 5),
    apart=st.sampled_from([0.1, 3.0, 1e4]),
    noise=st.sampled_from([1e-2, 1.0]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_scores_are_scipys(k, d, q, apart, noise, dtype):
    own = analysers(k, d, min(q, d), apart=apart, noise=noise)
    model, rows = by_hand(own), drawn(own, 70)[0].astype(dtype)
    logs = joint(model, rows.astype(float))
    assert_allclose(model.score_samples(rows), logsumexp(logs, axis=1), rtol=0, atol=1e-9)
    assert_allclose(model.predict_proba(rows), softmax(logs, axis=1), rtol=0, atol=1e-9)
    assert_array_equal(model.predict(rows), logs.argmax(axis=1))


def test_rows_and_weights_beyond_float32_are_scored():
    model = by_hand(TRUTH)
    rows = X[:6] * np.array([1, 1e5, 1e18, 1e19, 1e30, 1e90])[:, None]
    assert_allclose(model.score_samples(rows), logsumexp(joint(model, rows), axis=1), rtol=1e-11)
    model.weights_ = np.array([0, 0.5, 0.5, 0])
    assert set(model.predict(X)) == {1, 2}


@pytest.mark.parametrize(
    ("rows", "q"),
    [
        (X, 3),
        (drawn(analysers(1, 60, 5), 400)[0], 5),
        (load_wine().data, 2),
        (load_breast_cancer().data, 10),
    ],
)
def test_one_component_is_factor_analysis(rows, q):
    theirs = FactorAnalysis(q, svd_method="lapack").fit(rows).score(rows)
    assert factor(1, q).fit(rows).score(rows) > theirs - 1e-4


@pytest.mark.parametrize(("d", "reach"), [(10, 6), (24, 6), (24, 0.5), (40, 0.5)])
def test_labels_do_not_depend_on_units(d, reach):
    rows = drawn(analysers(7, d, 2, apart=0.3), 1500)[0]
    units = np.logspace(-reach, reach, d)
    other = (rows + 100) * units
    assert_array_equal(factor(5).fit_predict(rows), factor(5).fit_predict(other))


def test_thin_components_predict_new_rows():
    own = analysers(6, 40, 3)
    rows, new = drawn(own, 60)[0], drawn(own, 600, seed=1)[0]
    diagonal = GaussianMixture(6, covariance_type="diag", random_state=0).fit(rows)
    assert factor(6, 3).fit(rows).score(new) > diagonal.score(new)


def test_many_clusters_among_very_many_columns_are_found():
    own = analysers(120, 500, 8, apart=1.0)
    rows, labels = drawn(Factors(own.means, own.loadings / 3, own.uniquenesses), 3000)
    assert adjusted_rand_score(labels, factor(120, 8).fit_predict(rows)) > 0.98


def test_plain_em_never_falls():
    model = factor(3, accelerate=False, init_params="kmeans", reg_covar=0, tol=1e-5).fit(X)
    assert len(model.lower_bounds_) > 4
    assert np.diff(model.lower_bounds_).min() > -1e-11


def test_schedulers_give_the_same_bits_beyond_the_sample(client):
    own = analysers(4, 6, 1, apart=1.0)
    rows = da.concatenate(
        [
            da.from_delayed(dask.delayed(drawn)(own, 50_000, seed)[0], (50_000, 6), float)
            for seed in range(3)
        ]
    )
    fits = []
    for scheduler in "synchronous", "threads", client:
        with dask.config.set(scheduler=scheduler):
            fits.append(factor(4, 1).fit(rows))
    assert fits[0].lower_bound_ > by_hand(own).score(rows)
    assert_array_equal(fits[0].loadings_, fits[1].loadings_)
    assert_array_equal(fits[0].loadings_, fits[2].loadings_)


def test_weights_are_repeats():
    weights = np.random.default_rng(0).integers(1, 4, len(X))
    weighted = factor(tol=1e-9).fit(X, sample_weight=weights)
    repeated = factor(tol=1e-9).fit(np.repeat(X, weights, axis=0))
    assert_allclose(dense(weighted), dense(repeated), atol=1e-3)


def test_missing_values_are_marginalised_and_filled_as_in_the_dense_model():
    rows = with_holes(X[:300], 0.3)
    rows[0], rows[1] = np.nan, X[1]
    ours = by_hand(analysers(4, 14, 2, apart=0.3))
    full = GaussianMixture.from_sklearn(ours.to_sklearn()).set_params(missing="marginalize")
    assert_allclose(ours.score_samples(rows), full.score_samples(rows), atol=1e-9)
    assert_allclose(ours.predict_proba(rows), full.predict_proba(rows), atol=1e-9)
    assert_allclose(ours.impute(rows), full.impute(rows), atol=1e-8)
    scores = [each._density().unit_free_score(Rows(rows, None, True)) for each in (ours, full)]
    assert_allclose(*scores, atol=1e-8)


def test_a_fit_with_missing_values_is_at_an_optimum():
    rows = with_holes(X[:1200], 0.25)
    model = factor(missing="marginalize", tol=1e-8).fit(rows)
    best = model.score(rows)
    assert best > by_hand(TRUTH).score(rows)
    for name in "loadings_", "uniquenesses_":
        own = getattr(model, name)
        for change in 0.995, 1.005:
            setattr(model, name, own * change)
            assert model.score(rows) < best
        setattr(model, name, own)


@pytest.mark.parametrize("n", [400, 4000])
def test_columns_without_noise_may_have_missing_values(n):
    whole = drawn(analysers(3, 12, 2, noise=1e-14), n)[0]
    rows = with_holes(whole, 0.1)
    ours, best = (factor(3, 3, missing="marginalize").fit(each) for each in (rows, whole))
    # A missing value passes its least variance on to the next step, which raises it by a ninth.
    assert ours.score(rows) == pytest.approx(best.score(rows) - 6 * np.log(10 / 9), abs=0.1)


def test_statistics_add_across_rotated_factors():
    own = TRUTH[np.array([0])]
    own = Factors(own.means, 100 * own.loadings, own.uniquenesses)
    rows = drawn(own, 600)[0]
    turned = Factors(own.means + own.loadings[:, 0], -own.loadings[:, ::-1], own.uniquenesses)

    def moments(frame, values):
        return FactorMoments.of_rows(frame, values, csr_array(np.ones((1, len(values)))))

    whole = moments(own, rows)
    parts = moments(own, rows[:300]) + moments(turned, rows[300:])
    assert_allclose(parts.estimate().uniquenesses, whole.estimate().uniquenesses, rtol=1e-3)
    log_prob = FactorAnalyzer(rows.shape[1], 2).log_prob(own, rows)
    assert_allclose(whole.lower_bound(own), log_prob.sum(), rtol=1e-9)


def test_partial_fit_learns_from_a_stream_and_from_a_saved_model(tmp_path):
    model = factor().partial_fit(X[:400])
    model.save(tmp_path / "model")
    loaded = daskgmm.load(tmp_path / "model")
    for batch in np.split(X[400:], 13):
        model.partial_fit(batch)
        loaded.partial_fit(batch)
    assert model.score(X) > BEST
    assert model.weight_seen_ == pytest.approx(len(X))
    assert_allclose(loaded.loadings_, model.loadings_, rtol=1e-9)


def test_partial_fit_makes_room_for_a_new_cluster():
    model = factor().partial_fit(X[LABELS < 3]).partial_fit(X[LABELS == 3])
    assert adjusted_rand_score(LABELS, model.predict(X)) == 1
    assert model.score(X) > BEST - 0.1


def test_a_warm_start_continues_with_the_same_factors():
    model = factor(warm_start=True).fit(X[:500]).fit(X)
    assert model.score(X) > BEST
    with pytest.raises(ValueError, match=r"2-factor.*3-factor"):
        model.set_params(n_factors=3).fit(X)


@pytest.mark.parametrize(
    "start",
    [{"init_params": "k-means++"}, {"init_params": "kmeans"}, {"means_init": TRUTH.means}],
)
def test_other_starts(start):
    assert factor(**start).fit(X).score(X) > BEST


def test_a_search_finds_the_factors(tmp_path):
    types = "diag", "factor"
    search = GaussianMixtureSearch(
        [3, 4, 5], covariance_type=types, n_factors=[1, 2, 3], random_state=0
    ).fit(X[:1500])
    assert search.best_params_ == {"n_components": 4, "covariance_type": "factor", "n_factors": 2}
    assert search.results_["n_factors"].dropna().tolist() == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    search.save(tmp_path / "model")
    loaded = daskgmm.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.results_, search.results_)
    assert_array_equal(loaded.score_samples(X), search.score_samples(X))


def test_draws_and_summary_have_the_models_moments(fitted):
    rows, labels = fitted.sample(80_000)
    assert_allclose(np.cov(rows[labels == 0].T), dense(fitted)[0], atol=0.2)
    assert_allclose(fitted.summary()["x3_sd"], np.sqrt(dense(fitted)[:, 3, 3]))


def test_scikit_learn_gets_the_full_model(fitted):
    twin = fitted.to_sklearn()
    assert twin.covariance_type == "full"
    assert_allclose(twin.score_samples(X), fitted.score_samples(X), atol=1e-9)


def test_ellipses_are_those_of_the_full_model(fitted):
    twin = GaussianMixture.from_sklearn(fitted.to_sklearn())
    ours, full = ([line.get_xydata() for line in plot.clusters(m, X).lines] for m in (fitted, twin))
    plt.close("all")
    assert len(ours) >= 8
    for a, b in zip(ours, full, strict=True):  # a ring may start anywhere, and ends where it starts
        assert_allclose(np.cov(a[:-1].T), np.cov(b[:-1].T), atol=1e-8)


def test_noise_takes_the_scattered_rows():
    rows = np.vstack([X, np.random.default_rng(0).uniform(-12, 12, (300, 14))])
    assert_array_equal(factor(noise=True).fit_predict(rows) == -1, np.arange(3300) >= 3000)


def test_a_refit_leaves_no_attribute_of_the_other_type():
    model = GaussianMixture(2, random_state=0).fit(X[:300])
    assert not hasattr(model.set_params(covariance_type="factor").fit(X[:300]), "covariances_")
    assert not hasattr(model.set_params(covariance_type="diag").fit(X[:300]), "loadings_")


def test_nothing_is_square_in_the_columns(tmp_path):
    d = 4000
    rows, labels = drawn(analysers(2, d, 2), 80)
    tracemalloc.start()
    model = factor(2).fit(rows)
    classifier = daskgmm.GMMClassifier(mixture=factor(1)).fit(rows, labels)
    model.save(tmp_path / "model")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * d * d / 2
    assert (tmp_path / "model").stat().st_size < 2e6
    assert adjusted_rand_score(labels, model.predict(rows)) == classifier.score(rows, labels) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_awkward_columns():
    flag = np.random.default_rng(0).random(len(X)) < 0.02
    rows = np.column_stack([X, np.full(len(X), 7.0), X[:, 0] + X[:, 1], flag])
    model = factor(q=3).fit(rows)
    assert adjusted_rand_score(LABELS, model.predict(rows)) == 1
    assert np.isfinite(factor(2, 3).fit(X[:3]).score(X))


def test_a_splitter_cuts_as_with_any_other_type():
    column = np.random.default_rng(0).normal([0, 9], [1, 2], (400, 2)).reshape(-1, 1)
    splitters = [
        daskgmm.GMMFeatureSplitter(2, random_state=0, **options).fit(column)
        for options in ({}, {"covariance_type": "factor"}, {"mixture": factor(2, 3)})
    ]
    for splitter in splitters[1:]:
        assert_allclose(splitter.transform(column), splitters[0].transform(column), atol=1e-3)


@pytest.mark.parametrize("options", [{"mixture": factor()}, {"covariance_type": "factor"}])
def test_a_detector_finds_rows_off_the_factors(options):
    rng = np.random.default_rng(1)
    off = TRUTH.means[0] + 4 * rng.normal(size=(25, 14))
    rows = np.vstack([X, off])
    scores = daskgmm.GMMOutlierDetector(random_state=0, **options).fit(rows).score_samples(rows)
    assert (np.argsort(scores)[:25] >= len(X)).mean() > 0.85


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (daskgmm.BayesianGaussianMixture(covariance_type="factor"), "Got 'factor'"),
        (factor(q=15), "n_factors=15 is more than the 14 features"),
        (factor(q=0), "n_factors"),
        (factor(precisions_init=np.ones((4, 14))), "factor components has no precisions_init"),
        (GaussianMixtureSearch(covariance_type="factor", n_factors=[1.5]), "n_factors must hold"),
        (GaussianMixture(2_000_000), 'covariance_type="factor"'),
    ],
)
def test_refusals_come_before_any_scan(model, message):
    def unread(block):
        raise AssertionError("the rows were read")

    with pytest.raises(ValueError, match=message):
        model.fit(da.from_array(X).map_blocks(unread, meta=X[:0]))
