import numpy as np
import pytest
import sklearn.mixture
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.datasets import load_wine

from benchmarks.data import blobs, scattered_centres
from daskgmm import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    GMMOutlierDetector,
)
from daskgmm._summaries.ranks import RankScores
from daskgmm._types import Rows
from tests.helpers import chunked

X = blobs()[0]
WINE = load_wine().data[[57, 16, 32, 7, 56, 48, 9, 37, 5, 53, *range(59, 178)]]


def detector(*arguments, **options):
    return GMMOutlierDetector(*arguments, **{"random_state": 0} | options)


@pytest.mark.parametrize("threshold", [0.5, 0.99, 0.99999])
def test_the_quantile_is_exact_on_many_sorted_rows(threshold):
    rows = np.sort(np.random.default_rng(0).normal(size=(500_000, 1)), axis=0)
    model = detector(1, threshold=threshold).fit(chunked(rows, 45_000))
    assert (model.predict(rows) == -1).sum() == round(500_000 * (1 - threshold))
    assert model.n_passes_ == model.gmm_.n_passes_ + 1


@given(st.integers(0, 99), st.floats(0, 1), st.sampled_from([1, 12]))
def test_two_scans_cut_by_weight(seed, share, decimals):
    rng = np.random.default_rng(seed)
    rows = Rows(rng.normal(size=(900, 1)).round(decimals), rng.pareto(1, 900))
    scores, target = rows.values[:, 0], share * rows.weights.sum()

    def scan(*bounds):
        question = RankScores(lambda part: part.values[:, 0], *bounds)
        return (question(rows[:100]) + question(rows[100:500])) + question(rows[500:])

    cut = scan(1000, *scan(16).bracket(target)).cut(target)
    possible = np.array([rows.weights[scores < level].sum() for level in [*scores, np.inf]])
    down = possible[possible <= target * (1 + 1e-12)].max()
    up = possible[possible > down].min(initial=np.inf)
    expected = up if down < target / 2 and up - target < target - down else down
    assert_allclose(rows.weights[scores < cut].sum(), expected)


@pytest.mark.parametrize(
    "mixture", [GaussianMixture, BayesianGaussianMixture, GaussianMixtureSearch]
)
def test_a_given_mixture_scores_by_its_log_density(mixture):
    model = detector(mixture=mixture(3)).fit(X)
    assert_allclose(model.score_samples(X), mixture(3, random_state=0).fit(X).score_samples(X))
    assert_allclose(model.decision_function(X), model.score_samples(X) - model.offset_)
    assert_allclose(model.transform(X).T, [model.predict(X) < 0, -model.decision_function(X)])


def test_stddev_against_its_closed_form():
    """In 4 dimensions the scores are c - χ²/2, so their mode is c - 1."""
    rows = np.random.default_rng(0).normal(size=(200_000, 4))
    model = detector(1, method="stddev").fit(chunked(rows, 50_000))
    mode, deviation = -2 * np.log(2 * np.pi) - 1, 2.0
    assert_allclose(model.offset_, mode - 3 * deviation, atol=0.1)
    assert_allclose(model.set_threshold(1).offset_, mode - deviation, atol=0.1)


@pytest.mark.parametrize("method", ["quantile", "stddev"])
@pytest.mark.parametrize("n_components", [None, 3])
def test_flags_are_the_same_in_any_unit(method, n_components):
    flags = [detector(n_components, method=method).fit_predict(X * u) for u in (1, [1e-7, 1e3])]
    assert (flags[0] == flags[1]).all()
    assert (flags[0] == -1).any()


@pytest.mark.parametrize("k", [3, 10, 16])
def test_strays_come_before_small_clusters(k):
    centres = scattered_centres(k, k, 2)
    normal = blobs(k, np.linspace(2000 / k, 10_000 / k, k).astype(int), centres)[0]
    points = np.random.default_rng(k).uniform(normal.min(0) - 3, normal.max(0) + 3, (9999, 2))
    rows = np.r_[points[cdist(points, centres).min(axis=1) > 6][:30], normal]
    assert (detector().fit_predict(rows)[:30] == -1).mean() >= 0.85


@pytest.mark.parametrize("size", [45, 500])
@pytest.mark.parametrize("n_clusters", [3, 6])
def test_a_planted_group(size, n_clusters):
    centres = scattered_centres(0, n_clusters + 1, 5, gap=10)
    rows, labels = blobs(0, [size, *[4500 // n_clusters] * n_clusters], centres)
    rows *= [1e-5, 1, 1e5, 3, 7]
    flagged = detector(method="component").fit_predict(rows) == -1
    assert (flagged != (labels == 0)).sum() <= 2


def test_the_default_finds_a_small_tight_group():
    rows, labels = blobs(0, (30, 1500, 1500), [[6, 9], [0, 0], [12, 0]], [[0.3], [1], [1]])
    assert (detector(threshold=0.98).fit_predict(rows)[labels == 0] == -1).all()


@pytest.mark.filterwarnings("ignore:.*too few for a full covariance")
def test_wine():
    flags = [detector(method="component", random_state=s).fit_predict(WINE) < 0 for s in range(5)]
    assert np.median([each[:10].sum() for each in flags]) >= 9
    assert np.median([each[10:].sum() for each in flags]) <= 20


def test_wine_with_scikit_learns_settings():
    mixture = GaussianMixture(2, init_params="kmeans", reg_covar=1e-6, accelerate=False)
    model = detector(method="component", mixture=mixture).fit(WINE)
    light = model.gmm_.predict_proba(WINE)[:, model.gmm_.weights_.argmin()]
    assert ((model.predict(WINE) < 0) == (light > 0.5)).all()
    for threshold, false_alarms in (0.5, 11), (0.99999, 3):
        flagged = model.set_threshold(threshold).predict(WINE) < 0
        assert (flagged[:10].sum(), flagged[10:].sum()) == (10, false_alarms)


def test_no_light_component():
    with pytest.warns(UserWarning, match="No component is light"):
        assert (detector(method="component").fit_predict(X) == 1).all()


def test_set_threshold():
    model = detector(3).fit(X)
    with pytest.raises(ValueError, match=r"set_threshold\(threshold, X\)"):
        model.set_threshold(0.9)
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.set_threshold(3, X)
    assert model.threshold is None
    assert (model.set_threshold(0.9, chunked(X)).predict(X) == -1).sum() == 240


@pytest.mark.parametrize("seed", range(4))
def test_the_edge_of_a_small_cluster_is_no_group(seed):
    rows = blobs(seed, (50, 50), [[0, 0], [8, 8]])[0]
    with pytest.warns(UserWarning, match="No component is light"):
        detector(method="component").fit(rows)


@pytest.mark.parametrize("method", ["quantile", "stddev"])
@pytest.mark.parametrize(("n", "d"), [(500, 3), (2000, 10), (5000, 20)])
def test_new_rows_are_flagged_about_as_often_as_fitted_ones(n, d, method):
    fitted, new = np.split(np.random.default_rng(0).normal(size=(n + 20_000, d)), [n])
    assert 0.003 < (detector(method=method).fit(fitted).predict(new) < 0).mean() < 0.025


def test_a_broken_total_is_found():
    rows = np.random.default_rng(0).normal(size=(1000, 10))
    rows[:, 0] = rows[:, 1] + rows[:, 2] + 0.5 * (np.arange(1000) < 10)
    assert (detector().fit_predict(rows)[:10] < 0).sum() >= 9


@pytest.mark.filterwarnings("ignore:In the fitted mixture")
@pytest.mark.parametrize("options", [{}, {"n_components": 2, "max_group_weight": 0.2}])
@pytest.mark.parametrize(("d", "spread"), [(3, 0), (30, 0), (30, 0.1)])
def test_a_tight_group_in_many_columns(d, spread, options):
    rows = np.random.default_rng(0).normal(size=(2000, d))
    rows[:50] = 6 + spread * rows[:50]
    assert (detector(threshold=0.97, **options).fit_predict(rows)[:50] < 0).all()


@pytest.mark.filterwarnings("ignore:In the fitted mixture", "ignore:The best n_components")
@pytest.mark.parametrize(
    "options", [{}, {"n_components": 2}, {"mixture": GaussianMixtureSearch((1, 2, 3))}]
)
@pytest.mark.parametrize(("n", "far"), [(99, 1), (2000, 1), (2000, 3)])
def test_a_few_far_rows_are_not_their_own_normal(n, far, options):
    rows = np.random.default_rng(0).normal(size=(n, 3))
    rows[:far] += 100
    model = detector(**options).fit(rows)
    assert (model.predict(rows)[:far] < 0).all()
    if options:
        assert_allclose(model.score_samples(rows), model.gmm_.score_samples(rows))


def test_repeated_rows_at_the_cut():
    rows = np.random.default_rng(0).normal(size=(2000, 3))
    rows[:30] = 999
    assert (detector().fit_predict(rows)[:30] < 0).all()
    rows[:100] = 999
    with pytest.warns(UserWarning, match="the next 5.00% share one score"):
        assert (detector().fit_predict(rows)[:100] > 0).all()


def test_scikit_learns_mixture_as_the_template():
    with pytest.raises(ValueError, match="import that from daskgmm"):
        detector(mixture=sklearn.mixture.GaussianMixture()).fit(X)


@pytest.mark.parametrize("fill_value", [999_999_999_999, 1e20, 9.96921e36])
@pytest.mark.parametrize(("n", "d"), [(300, 3), (8000, 12)])
def test_one_huge_fill_value_is_flagged_and_hides_no_other_outlier(n, d, fill_value):
    rng = np.random.default_rng(3)
    rows, new = rng.normal(20, size=(n, d)), rng.normal(20, size=(2000, d))
    rows[0, 0] = fill_value
    detector = GMMOutlierDetector(contamination=0.01, random_state=0).fit(rows)
    assert detector.predict(rows[:1]) == -1
    assert (detector.predict(new) == -1).mean() < 0.03
    assert (detector.predict(new + 10 * np.eye(d)[0]) == -1).all()
