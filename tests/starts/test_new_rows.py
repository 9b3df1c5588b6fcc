"""With default settings, a model is right on rows that it was not fitted on."""

import warnings

import numpy as np
import pytest
import sklearn.mixture
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import ortho_group
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score, log_loss

from benchmarks.data import benchmark_data, blobs, scattered_centres
from daskgmm import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    GMMClassifier,
    GMMOutlierDetector,
)
from tests.helpers import TYPES, chunked

CENTRES = [[0, 0], [8, 1], [2, 9], [11, 10]]
SDS = [[1, 1], [0.6, 1.2], [1.3, 0.7], [0.8, 0.8]]
X, LABELS = blobs(0, (700, 500, 400, 400), CENTRES, SDS)
NEW, NEW_LABELS = blobs(1, (100,) * 4, CENTRES, SDS)


def agree(one, other):
    """Whether two labellings differ on next to no row."""
    return adjusted_rand_score(one, other) > 0.97


def derived(coefficients, offset, decimals):
    """A column that is exact in the fitted rows, and rounded in the new ones."""
    return X @ coefficients + offset, (NEW @ coefficients + offset).round(decimals)


def unseen_level(n_levels, off=0, on=1):
    levels = np.random.default_rng(2).integers(n_levels, size=(len(X), 1))
    return np.where(levels == np.arange(n_levels), on, off), np.full((len(NEW), n_levels), off)


def with_slips(columns, *errors):
    fitted, new = columns
    return np.concatenate([fitted[: len(errors)] + errors, fitted[len(errors) :]]), new


def rare_value(usual, rare):
    """Six rows have it, all of one cluster, and so does every new row."""
    column = np.full(len(X), float(usual))
    column[np.flatnonzero(LABELS == 2)[:6]] = rare
    return column, np.full(len(NEW), rare)


def sparse_counts(transform):
    rng = np.random.default_rng(3)
    return transform(rng.poisson(0.04, len(X))), transform(rng.poisson(0.8, len(NEW)))


WITHOUT_VARIANCE = {
    "an unseen level": unseen_level(6),
    "an unseen level, coded -1 and 1": unseen_level(3, -1),
    "a weighted total": derived([2.5, -0.7], 3, 0),
    "a column in another unit": derived([1.8, 0], 32, 0),
}
DISCRETE = {
    "a rare flag": rare_value(0, 1),
    "a rare second value": rare_value(np.e, -0.4),
    "roots of counts": sparse_counts(np.sqrt),
}
NEARLY_WITHOUT_VARIANCE = {
    "a total with a slip": with_slips(derived([1, 1], 0, 0), 0.3),
    "a total with unlike slips": with_slips(derived([1, 1], 0, 0), 0.002, -0.5, 0.03),
    "a total in four digits": (
        np.char.mod("%.4g", X.sum(axis=1)).astype(float),
        NEW.sum(1).round(),
    ),
}
EXTRA = WITHOUT_VARIANCE | NEARLY_WITHOUT_VARIANCE | DISCRETE


def widened(name):
    fitted, new = EXTRA[name]
    return np.c_[X, fitted], np.c_[NEW, new]


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("name", EXTRA)
def test_the_other_columns_decide(name, covariance_type):
    rows, new = widened(name)
    mixture = GaussianMixture(4, covariance_type=covariance_type, random_state=0).fit(rows)
    assert agree(mixture.predict(np.r_[rows, new]), np.r_[LABELS, NEW_LABELS])
    assert agree(mixture.predict(new), NEW_LABELS)
    classifier = GMMClassifier(covariance_type=covariance_type).fit(rows, LABELS)
    assert classifier.score(new, NEW_LABELS) > 0.98


@pytest.mark.parametrize("covariance_type", ["EVI", "EVE", "VVE", "EEV", "EVV"])
def test_the_other_columns_decide_under_a_constraint(covariance_type):
    rows, new = widened("an unseen level")
    model = GaussianMixture(4, covariance_type=covariance_type, random_state=0)
    with pytest.warns(UserWarning, match="constant"):
        model.fit(np.c_[rows, np.zeros(len(rows))])
    assert agree(model.predict(np.c_[new, np.ones(len(new))]), NEW_LABELS)


@pytest.mark.filterwarnings("ignore:Class False")  # it alone has no variance there
def test_a_class_that_breaks_a_total_is_no_slip():
    broken = np.arange(len(X)) < 15
    rows = np.c_[X, X.sum(axis=1) + broken * np.random.default_rng(0).uniform(1, 2, len(X))]
    assert GMMClassifier().fit(rows, broken).score(rows, broken) == 1


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("covariance_type", ["EVE", "EVV"])
def test_a_constraint_beside_a_one_hot_block_in_any_unit(covariance_type, unit):
    rows, _ = widened("an unseen level")
    rows[:, 0] *= unit
    model = GaussianMixture(4, covariance_type=covariance_type, random_state=0)
    assert agree(model.fit_predict(rows), LABELS)


@pytest.mark.filterwarnings("ignore:In the fitted mixture")  # of the one row
@pytest.mark.parametrize("error", [0.5, 1000])
def test_a_slip_widens_no_cluster_and_blinds_no_detector(error):
    total, _ = with_slips(derived([1, 1], 0, 0), error)
    rows = np.c_[X, total]
    model = GaussianMixture(4 + (error > 1), random_state=0).fit(rows)
    assert model.covariances_[model.weights_ > 0.1, 0, 0].max() < 2
    detector = GMMOutlierDetector(random_state=0).fit(rows)
    assert (detector.predict(np.c_[NEW, NEW.sum(axis=1) + 1]) < 0).mean() > 0.95


@pytest.mark.parametrize("levels", [(0, 1, 10), (0, 10, 50), (-999, 0, 1)])
def test_uneven_levels_have_a_bounded_say(levels):
    rows = np.c_[X, np.random.default_rng(0).choice(levels, len(X))]
    assert agree(GaussianMixture(4, random_state=0).fit_predict(rows), LABELS)


@pytest.mark.parametrize("name", ["an unseen level", "a weighted total", "a rare second value"])
def test_the_other_columns_decide_for_a_model_that_chooses_its_size(name):
    rows, new = widened(name)
    search = GaussianMixtureSearch((3, 4, 5), covariance_type="full", random_state=0)
    for model in search, BayesianGaussianMixture(6, random_state=0):
        assert agree(model.fit(chunked(rows, 1000)).predict(new), NEW_LABELS)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
@pytest.mark.parametrize("n_levels", [2, 3])
def test_spare_components_do_not_split_clusters_by_level(n_levels, covariance_type):
    rows, labels = blobs(0, (500,) * 4, CENTRES)
    model = BayesianGaussianMixture(8, covariance_type=covariance_type, random_state=0)
    assert agree(model.fit_predict(np.c_[rows, unseen_level(n_levels)[0]]), labels)


@pytest.mark.parametrize("name", WITHOUT_VARIANCE)
def test_a_direction_without_variance_changes_no_probability_but_raises_the_alarm(name):
    rows, _ = widened(name)
    off = rows[:300] + np.eye(rows.shape[1])[-1]
    model = GMMClassifier().fit(rows, LABELS)
    assert (abs(model.predict_proba(off) - model.predict_proba(rows[:300])) < 0.01).mean() > 0.99
    detector = GMMOutlierDetector(random_state=0).fit(rows[300:])
    assert (detector.predict(off) == -1).mean() > 0.95
    assert (detector.predict(rows[:300]) == -1).mean() < 0.04


@settings(max_examples=16)
@given(
    kind=st.sampled_from(["flag", "one-hot block", "total", "copy"]),
    covariance_type=st.sampled_from(["full", "tied", "diag"]),  # spherical needs one unit
    k=st.integers(2, 4),
    d=st.integers(2, 4),
    power=st.integers(-4, 4),
    seed=st.integers(0, 9999),
)
def test_an_uninformative_column_changes_next_to_no_label(kind, covariance_type, k, d, power, seed):
    rng, unit = np.random.default_rng(seed), 10.0**power
    centres, sds = scattered_centres(seed, k, d, gap=9), rng.uniform(0.6, 1.2, (k, d))
    rows, labels = blobs(seed, rng.integers(300, 500, k), centres, sds)
    if kind == "flag":
        extra = rng.normal() + (np.arange(len(rows)) % rng.choice([2, 20, 200]) == 0)
    elif kind == "one-hot block":
        n_levels = rng.integers(2, 8)
        extra = np.eye(n_levels)[rng.choice(n_levels, len(rows), p=rng.dirichlet([5] * n_levels))]
    elif kind == "total":
        extra = rows @ rng.choice([-2, -1, 0.5, 1], d)
    else:
        extra = rows[:, rng.integers(d)] + rng.normal()
    fitted = np.arange(len(rows)) >= 200

    def predictions(model, table, units):
        """For the fitted rows as they are, and for the new ones rounded."""
        model.fit(table[fitted] * units, labels[fitted])
        return [model.predict(part * units) for part in (table[fitted], table[~fitted].round(1))]

    wider = np.c_[rows, extra]
    options = {"covariance_type": covariance_type, "random_state": seed}
    for model in GaussianMixture(k, **options), GMMClassifier(**options):
        before = predictions(model, rows, 1)
        after = predictions(model, wider, np.where(np.arange(wider.shape[1]) < d, 1, unit))
        assert list(map(agree, before, after)) == [True, True]


@pytest.mark.parametrize("transform", [np.log1p, np.sqrt, np.arcsinh, lambda x: np.log2(x + 0.5)])
@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_a_background_of_small_counts_is_one_component(rate, transform):
    rng = np.random.default_rng(4)
    busy = rng.random(3000) < 0.15
    counts = np.where(busy, rng.negative_binomial(6, 0.08, 3000), rng.poisson(rate, 3000))
    found = GaussianMixture(2, random_state=0).fit_predict(transform(counts)[:, None])
    assert (found != busy).sum() <= 5


@pytest.mark.parametrize("transform", [np.cbrt, lambda x: np.log(x + 0.1)])
def test_zeros_that_a_transform_sets_apart_stay_in_the_background(transform):
    rng = np.random.default_rng(0)
    busy = rng.random(5000) < 0.1
    counts = np.where(busy, rng.negative_binomial(8, 0.07, 5000), rng.poisson(1.5, 5000))
    assert agree(GaussianMixture(2, random_state=0).fit_predict(transform(counts)[:, None]), busy)


def few_rows(k, size, d):
    return blobs(0, (size,) * k, np.random.default_rng(5).normal(0, 8, (k, d)))


@pytest.mark.parametrize(("k", "size", "d"), [(3, 12, 8), (5, 10, 6)])
def test_a_search_on_few_rows_finds_the_clusters(k, size, d):
    rows, labels = few_rows(k, size, d)
    search = GaussianMixtureSearch(range(2, 11), random_state=0).fit(rows)
    assert search.best_params_["n_components"] == k
    assert agree(search.predict(rows), labels)


@pytest.mark.filterwarnings("ignore:In the fitted mixture")
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_a_loop_over_bic_does_not_run_to_the_top(covariance_type):
    rows, options = few_rows(3, 25, 6)[0], {"covariance_type": covariance_type, "random_state": 0}
    bics = {k: GaussianMixture(k, **options).fit(rows).bic(rows) for k in (2, 3, 4, 9, 18)}
    assert min(bics, key=bics.get) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_thin_components_score_new_rows_above_scikit_learns():
    rows = load_digits().data
    rows = np.random.default_rng(0).permutation(rows) + np.random.default_rng(1).random(rows.shape)
    ours, theirs = (
        kind(8, random_state=0).fit(rows[:900]).score(rows[900:])
        for kind in (GaussianMixture, sklearn.mixture.GaussianMixture)
    )
    assert ours > theirs + 3


@pytest.mark.filterwarnings("ignore:.*too few for a full covariance")
@pytest.mark.parametrize("size", [4, 15, 40])
def test_thin_classes_are_as_modest_as_discriminant_analysis_with_shrinkage(size):
    figures = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        centres, mixing = rng.normal(0, 0.6, (4, 12)), np.eye(12) + rng.normal(0, 0.2, (12, 12))
        (rows, y), (new, truth) = (blobs(seed + n, (n,) * 4, centres) for n in (size, 300))
        for model in GMMClassifier(), LinearDiscriminantAnalysis("lsqr", "auto"):
            proba = model.fit(rows @ mixing, y).predict_proba(new @ mixing)
            figures.append([(proba.argmax(axis=1) == truth).mean(), log_loss(truth, proba)])
    (accuracy, loss), (their_accuracy, their_loss) = np.reshape(figures, (-1, 2, 2)).mean(axis=0)
    assert accuracy > their_accuracy - 0.03
    assert loss < 1.2 * their_loss


def test_what_thin_components_borrow_has_no_unit_and_vanishes_with_rows():
    rows, units = benchmark_data(2000, 6, 1)[0], 10.0 ** np.arange(-3, 3)

    def covariance(rows):
        return GaussianMixture().fit(rows).covariances_[0]

    thin, likeliest = covariance(rows[:9]), np.cov(rows[:9].T, bias=True)
    assert np.linalg.eigvalsh(thin).min() > 2 * np.linalg.eigvalsh(likeliest).min()
    assert_allclose(covariance(rows[:9] * units), thin * np.outer(units, units), rtol=1e-8)
    assert_allclose(covariance(rows), np.cov(rows.T, bias=True), atol=1e-8)


def test_a_numeric_reg_covar_is_all_that_a_thin_component_gets():
    rows = np.c_[X, X.sum(axis=1), np.arange(len(X)) == 1][:7]
    ours, theirs = (
        kind(reg_covar=1e-3).fit(rows)
        for kind in (GaussianMixture, sklearn.mixture.GaussianMixture)
    )
    assert_allclose(ours.covariances_, theirs.covariances_, rtol=1e-10)


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize(("k", "size", "d"), [(8, 50, 1), (14, 35, 3)])
def test_the_bayesian_prior_merges_no_clear_clusters(k, size, d, covariance_type):
    rows, labels = blobs(0, (size,) * k, scattered_centres(0, k, d, gap=10))
    model = BayesianGaussianMixture(k + 3, covariance_type=covariance_type, random_state=0)
    assert adjusted_rand_score(labels, model.fit_predict(rows)) == 1


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(("shape", "n_noise"), [((4, 4), 4), ((8,), 5)])
def test_the_bayesian_prior_merges_no_clusters_beside_columns_of_noise(shape, n_noise, turned):
    centres = np.pad(10 * np.indices(shape).reshape(len(shape), -1).T, [(0, 0), (0, n_noise)])
    rows, labels = blobs(0, (60,) * len(centres), centres)
    rows = rows @ ortho_group.rvs(rows.shape[1], random_state=0) if turned else rows
    assert agree(
        BayesianGaussianMixture(len(centres) + 2, random_state=0).fit_predict(rows), labels
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_bayesian_mixture_keeps_one_wide_cloud_whole(seed):
    rows = np.random.default_rng(seed).normal(size=(500, 50))
    assert BayesianGaussianMixture(8, random_state=0).fit(rows).weights_[0] > 0.99


def test_emptied_components_come_last_and_weigh_nothing():
    weights = BayesianGaussianMixture(9, random_state=0).fit(X[:200]).weights_
    assert_allclose(weights[:4], np.sort(np.bincount(LABELS[:200]))[::-1] / 200, atol=0.01)
    assert weights[4:].sum() < 0.002


def test_a_bayesian_mixture_takes_fewer_distinct_rows_than_components():
    rows = np.repeat([[0.5, 2], [0.5, 30], [12, 2]], [60, 90, 150], axis=0)
    model = BayesianGaussianMixture(8, random_state=0).fit(rows)
    assert len(model.weights_) == 8
    assert (model.weights_ > 0.01).sum() <= 3
    assert_allclose(model.weights_ @ model.means_, rows.mean(axis=0), rtol=0.02)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("tol", [1e-4, "auto"])
def test_a_bayesian_mixture_that_is_stepped_converges(tol):
    model = BayesianGaussianMixture(6, warm_start=True, max_iter=1, tol=tol, random_state=0)
    assert any(model.fit(X).converged_ for _ in range(20))
    whole = BayesianGaussianMixture(6, random_state=0).fit(X)
    assert_allclose(model.lower_bound_, whole.lower_bound_, rtol=0, atol=0.1)


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize(("d", "n_batches"), [(1, 5), (2, 17), (4, 17)])
def test_a_stream_sorted_by_cluster(d, n_batches, covariance_type):
    rows, labels = blobs(0, (1000,) * 5, scattered_centres(0, 5, d))
    model = GaussianMixture(5, covariance_type=covariance_type, random_state=0)
    for batch in np.array_split(rows[labels.argsort(kind="stable")], n_batches):
        model.partial_fit(batch)
    assert agree(model.predict(rows), labels)
    assert_allclose(model.weights_, 0.2, atol=0.01)


@pytest.mark.parametrize("batch_rows", [20, 1000])
def test_a_sorted_stream_of_clusters_that_touch(batch_rows):
    rows, labels = blobs(0, (2000,) * 3, [[0, 0, 0], [5, 0, 0], [0, 5, 0]])
    model = GaussianMixture(3, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # of the first batch's few rows
        for batch in np.split(rows[labels.argsort(kind="stable")], len(rows) // batch_rows):
            model.partial_fit(batch)
    assert adjusted_rand_score(labels, model.predict(rows)) > 0.9


def test_components_that_make_no_room_keep_their_numbers():
    means = [[11, 10], [-0.5, 0], [2, 9], [0.5, 0]]  # two on one cluster, and none on the second
    model = GaussianMixture(4, means_init=means, tol=1e-3).fit(X[LABELS != 1])
    before = model.means_.copy()
    model.partial_fit(X[LABELS == 1])
    assert_allclose(model.means_[[0, 2]], before[[0, 2]], atol=1e-3)
    assert agree(model.predict(NEW), NEW_LABELS)


def test_a_few_far_rows_take_no_component_if_merging_costs_more():
    model = GaussianMixture(4, random_state=0).fit(X)
    model.partial_fit(np.r_[NEW, NEW[NEW_LABELS == 3][:12] + 6])
    assert agree(model.predict(X), LABELS)


@pytest.mark.parametrize(
    ("covariance_type", "d", "size", "sd"),
    [("full", 3, 60, 0.1), ("diag", 2, 80, 0.08), ("spherical", 1, 200, 0.03)],
)
@pytest.mark.parametrize("seed", range(2))
def test_a_dense_clump_in_a_broad_cloud(covariance_type, d, size, sd, seed):
    centre = np.array([0.7, -1, 0.3])[:d]
    rows, _ = blobs(seed, (4000, size), [0 * centre, centre], [[1], [sd]])
    model = GaussianMixture(2, covariance_type=covariance_type, random_state=seed).fit(rows)
    assert_allclose(model.means_[model.weights_.argmin()], centre, atol=sd)
    assert_allclose(model.weights_.min() * len(rows), size, rtol=0.3)


@pytest.mark.parametrize("init_params", ["random_from_data", "k-means++"])
@pytest.mark.parametrize("d", [1, 2])
def test_no_iterations_return_the_start(d, init_params):
    rows = X[:, :d]
    model = GaussianMixture(3, init_params=init_params, max_iter=0, random_state=0).fit(rows)
    assert (model.n_iter_, model.converged_) == (0, False)
    assert all((rows == mean).all(axis=1).any() for mean in model.means_)


@pytest.mark.parametrize("options", [{}, {"novelty": True}, {"n_components": 4}])
def test_a_detector_flags_a_total_that_is_merely_rounded(options):
    rows, new = (np.c_[10 * each, 10 * each.sum(axis=1)] for each in (X, NEW))
    detector = GMMOutlierDetector(random_state=0, **options).fit(rows)
    rounded = np.c_[new[:, :-1], new[:, -1].round(1)]
    assert (detector.predict(rounded) < 0).mean() > 0.8
    assert (detector.predict(new.astype(np.float32)) < 0).mean() < 0.03
