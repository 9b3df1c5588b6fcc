"""A uniform background."""

import pickle

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

import daskgmm
from daskgmm import GaussianMixture, GaussianMixtureSearch
from tests.helpers import assert_same_fit, chunked, counted, with_holes, write_parts

CENTRES = np.array([[-8.0, 0, 3], [0, 9, -5], [7, -4, 0]])
TYPES = ["full", "tied", "diag", "spherical", "EII", "VEI", "EVE", "VEV", "factor"]


def noisy(n=900, share=0.3, seed=0, reach=20):
    rng = np.random.default_rng(seed)
    labels = np.where(rng.random(n) < share, -1, rng.integers(3, size=n))
    scattered = rng.uniform(-reach, reach, (n, 3))
    return np.where(labels[:, None] < 0, scattered, rng.normal(CENTRES[labels])), labels


X, LABELS = noisy()


def fit(rows=X, **options):
    return GaussianMixture(3, **{"noise": True, "random_state": 0} | options).fit(rows)


def joint(model, rows):
    """(n, k + 1): each weight times the density of the cells that a row has."""
    widths, table = np.diff(model.noise_box_, axis=0)[0], []
    for row in rows:
        seen = ~np.isnan(row)
        own = [
            multivariate_normal(mean[seen], cov[np.ix_(seen, seen)]).pdf(row[seen])
            for mean, cov in zip(model.means_, model.covariances_, strict=True)
        ]
        table.append([*model.weights_ * own, model.noise_weight_ / widths[seen].prod()])
    return np.array(table)


@pytest.fixture(scope="module")
def model():
    return fit(missing="marginalize")


@pytest.mark.parametrize("covariance_type", TYPES)
def test_every_type_finds_the_noise_is_saved_and_continues(covariance_type, tmp_path):
    model = fit(covariance_type=covariance_type)
    assert (model.predict(X) == LABELS).mean() > 0.98
    assert model.noise_weight_ == pytest.approx((LABELS < 0).mean(), abs=0.01)
    assert model.weights_.sum() + model.noise_weight_ == pytest.approx(1)
    assert_allclose(model.summary().iloc[:3].filter(like="_sd"), 1, atol=0.15)
    model.save(tmp_path / "model")
    loaded, more = daskgmm.load(tmp_path / "model"), noisy(share=0.5, seed=1)[0]
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert_array_equal(loaded.partial_fit(more).means_, model.partial_fit(more).means_)
    assert model.weight_seen_ == pytest.approx(1800)
    assert model.noise_weight_ == pytest.approx(0.4, abs=0.025)


@pytest.mark.parametrize(("share", "reach"), [(0, 20), (0.01, 500), (0.85, 20)])
def test_it_needs_no_hint_of_how_much_is_noise(share, reach):
    model = fit(noisy(2000, share, reach=reach)[0])
    assert_allclose(model.means_, CENTRES, atol=0.35)
    assert model.noise_weight_ == pytest.approx(share, abs=0.02)
    assert model.predict([[1e4, 0, 0]]) == [-1]  # outside the box


def test_the_fit_is_a_fixed_point_of_textbook_em(model):
    resp = joint(model, X)
    resp /= resp.sum(axis=1, keepdims=True)
    assert_array_equal(model.noise_box_, [X.min(axis=0), X.max(axis=0)])
    assert_allclose(resp.mean(axis=0), [*model.weights_, model.noise_weight_], atol=1e-6)
    for j in range(3):
        assert_allclose(model.means_[j], np.average(X, 0, resp[:, j]), atol=1e-5)
        spread = np.cov(X.T, aweights=resp[:, j], bias=True)
        assert_allclose(model.covariances_[j], spread, atol=1e-5)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3]))
def test_scores_and_criteria_are_scipys(model, seed, holes):
    rows = with_holes(noisy(20, seed=seed, reach=30)[0], holes, seed)
    rows = rows[~np.isnan(rows).all(axis=1)]
    table = joint(model, rows)
    total, proba = np.log(table.sum(axis=1)), table / table.sum(axis=1, keepdims=True)
    assert_allclose(model.score_samples(rows), total, atol=1e-8)
    assert_allclose(model.predict_proba(rows), proba, atol=1e-8)
    assert_array_equal(model.predict(rows), np.array([0, 1, 2, -1])[proba.argmax(axis=1)])
    bic = -2 * total.sum() + (29 + 2) * np.log(len(rows))
    assert model.bic(rows) == pytest.approx(bic)
    assert model.icl(rows) == pytest.approx(bic - 2 * np.log(proba.max(axis=1)).sum())


@pytest.mark.parametrize("covariance_type", ["full", "VEI", "factor"])
def test_the_likelihood_never_falls_with_holes(covariance_type):
    options = {"missing": "marginalize", "accelerate": False, "init_params": "kmeans"}
    model = fit(with_holes(X, 0.15), covariance_type=covariance_type, tol=1e-4, **options)
    assert np.diff(model.lower_bounds_).min() > -1e-9
    assert model.noise_weight_ > 0.1


def test_holes_of_noise_are_filled_with_the_centre(model):
    far, near = model.impute(np.array([[np.nan, 19, 19], [np.nan, 9, -5]]))[:, 0]
    assert far == pytest.approx(model.noise_box_[:, 0].mean())
    assert near == pytest.approx(0, abs=0.3)


def test_weights_count_as_repeated_rows():
    counts = np.where(LABELS < 0, 1, 3)
    weighted = GaussianMixture(3, noise=True, random_state=0).fit(X, sample_weight=counts)
    assert_same_fit(weighted, fit(X.repeat(counts, axis=0)), 1e-5)


def test_units_and_constant_columns_change_nothing(model):
    with pytest.warns(UserWarning, match="constant"):
        other = fit(np.column_stack([X * [1e-6, 1, 1e6], np.full(900, 7.0)]))
    assert other.noise_weight_ == pytest.approx(model.noise_weight_, abs=1e-5)


def test_a_volume_stretches_the_box(model):
    wide = fit(noise=1e9, warm_start=True).fit(X).partial_fit(X)
    assert np.diff(wide.noise_box_, axis=0).prod() == pytest.approx(1e9)
    assert_allclose(wide.noise_box_.mean(axis=0), model.noise_box_.mean(axis=0), atol=1e-9)
    assert wide.score_samples([[1e5, 0, 0]]) == pytest.approx(np.log(wide.noise_weight_ / 1e9))


def test_a_volume_that_leaves_no_row_to_the_components_is_named():
    with pytest.raises(ValueError, match="larger volume"):
        fit(noise=1e-30)


def test_samples_match_the_summary(model):
    rows, labels = dask.compute(*model.sample(40_000, chunks=10_000))
    summary, groups = model.summary(), pd.DataFrame(rows).groupby(labels)
    assert summary.index.tolist() == [0, 1, 2, -1]
    assert summary["rows"].sum() == pytest.approx(900)
    assert_allclose(groups.size()[summary.index] / 40_000, summary["weight"], atol=0.01)
    assert_allclose(groups.mean().loc[summary.index], summary.filter(like="_mean"), atol=0.4)
    assert_allclose(groups.std().loc[summary.index], summary.filter(like="_sd"), rtol=0.03)


def test_parquet_on_a_cluster(client, tmp_path):
    table = write_parts(pd.DataFrame(X, columns=list("abc")), tmp_path / "rows")
    model = fit(table)
    result = model.transform(table).compute()
    assert list(result)[-2:] == ["cluster_proba_noise", "log_density"]
    assert (result["cluster"].to_numpy() == LABELS).mean() > 0.98
    assert_allclose(model.predict_proba(table).compute(), result.filter(like="proba"))
    with dask.config.set(scheduler="sync"):
        assert_same_fit(model, fit(table), 0)


def test_many_rows_take_few_passes():
    model = fit(chunked(noisy(200_000, 0.6)[0], 50_000))
    assert model.noise_weight_ == pytest.approx(0.6, abs=0.005)
    assert model.n_passes_ <= 5


@pytest.mark.parametrize("covariance_type", ["full", "factor"])
def test_a_stream_takes_batches_of_pure_noise(covariance_type):
    model = fit(covariance_type=covariance_type)
    means, noise = model.means_, model.noise_weight_ * 900
    model.partial_fit(np.random.default_rng(0).uniform(100, 900, (100, 3))).partial_fit(
        [[90, 0, 0]]
    )
    assert_allclose(model.means_, means, atol=1e-3)
    assert model.noise_weight_ * 1001 == pytest.approx(noise + 101)


def test_a_new_cluster_in_a_stream_is_no_noise():
    model = fit(X[LABELS != 2])
    model.partial_fit(X[LABELS == 2])
    assert abs(model.means_ - CENTRES[2]).max(axis=1).min() < 0.3


@pytest.mark.parametrize("share", [0, 0.3])
def test_a_search_decides_whether_there_is_noise(share, tmp_path):
    rows = noisy(share=share)[0]
    search = GaussianMixtureSearch(range(2, 5), covariance_type="diag", noise=[False, True])
    search.set_params(random_state=0).fit(rows).save(tmp_path / "search")
    search = daskgmm.load(tmp_path / "search")
    assert search.best_params_ == {"n_components": 3, "covariance_type": "diag", "noise": share > 0}
    assert search.results_["noise"].tolist() == [False] * 3 + [True] * 3
    assert search.results_["bic"].min() == pytest.approx(search.bic(rows))
    assert search.best_estimator_.noise == (share > 0)


def test_a_later_fit_leaves_no_noise_behind(model):
    again = pickle.loads(pickle.dumps(model)).set_params(noise=False)
    with pytest.raises(ValueError, match="with noise"):
        again.partial_fit(X)
    assert again.fit(X).predict_proba(X).shape == (900, 3)
    assert not hasattr(again, "noise_weight_")


def test_a_classifier_shrugs_off_scattered_rows():
    classes = np.where(LABELS < 0, np.arange(900) % 3, LABELS)
    model = daskgmm.GMMClassifier(mixture=GaussianMixture(noise=True), random_state=0)
    assert model.fit(X, classes).score(X[LABELS >= 0], LABELS[LABELS >= 0]) == 1
    assert_allclose([each.means_[0] for each in model.gmms_.values()], CENTRES, atol=0.3)
    scattered = np.bincount(classes[LABELS < 0])
    assert_allclose(model.predict_proba([[19, 19, 19]])[0], scattered / scattered.sum(), atol=0.01)


def test_what_cannot_hold_noise_refuses_it(model):
    with pytest.raises(ValueError, match="noise"):
        model.to_sklearn()
    table, reads = counted(pd.DataFrame(X, columns=list("abc")))
    for template in GaussianMixture(2, noise=True), GaussianMixtureSearch(noise=[False, True]):
        with pytest.raises(ValueError, match="noise"):
            daskgmm.GMMFeatureSplitter(mixture=template).fit(table)
    for wrong in 0, -1.0, np.inf, "yes", [], [True, 0]:
        for kind in GaussianMixture, GaussianMixtureSearch:
            with pytest.raises(ValueError, match="noise"):
                kind(noise=wrong).fit(table)
    assert reads == []


@pytest.mark.parametrize(("n_levels", "n_columns"), [(2, 4), (3, 6), (5, 8)])
def test_evenly_used_levels_are_not_noise(n_levels, n_columns):
    rng = np.random.default_rng(n_levels)
    clusters = rng.normal(9 * rng.integers(2, size=(2000, 1)), size=(2000, 2))
    rows = np.c_[clusters, rng.integers(n_levels, size=(2000, n_columns))]
    assert (GaussianMixture(2, noise=True, random_state=1).fit_predict(rows) == -1).mean() < 0.01


def test_one_far_row_does_not_thin_the_background():
    rng = np.random.default_rng(2)
    rows = np.r_[rng.normal(size=(600, 2)), rng.uniform(-20, 20, (300, 2))]
    plain, spoilt = (GaussianMixture(noise=True).fit(np.r_[rows, [[far, 0]]]) for far in (0, 1e9))
    assert_allclose(spoilt.noise_box_, plain.noise_box_)
    assert (spoilt.predict(rows) == plain.predict(rows)).mean() > 0.99


def test_with_a_category_and_a_log_scaled_column():
    rng = np.random.default_rng(3)
    kind = rng.choice(3, 1500, p=[0.4, 0.4, 0.2])  # the last is noise
    x, logs = np.where(
        kind == 2, rng.uniform(-12, 12, (2, 1500)), rng.normal(8 * kind - 4, 0.5, (2, 1500))
    )
    plan = np.where(rng.random(1500) < np.array([0.9, 0.1, 0.5])[kind], "a", "b")
    table = pd.DataFrame({"x": x, "spend": np.exp(logs) * (rng.random(1500) < 0.9), "plan": plan})
    model = GaussianMixture(2, noise=True, log_features=["spend"], random_state=3).fit(table)
    assert (model.predict(table) == np.where(kind == 2, -1, kind)).mean() > 0.97

    rows = table[table.spend > 0]
    numbers, level = np.c_[rows.x, np.log(rows.spend)], (rows.plan == "b").to_numpy(int)
    clusters = [
        multivariate_normal(*pair).pdf(numbers)
        for pair in zip(model.means_, model.covariances_, strict=True)
    ]
    clusters *= model.category_proba_["plan"][:, level] * (1 - model.zero_proba_["spend"][:, None])
    shares = (
        table.plan.value_counts(normalize=True)[rows.plan].to_numpy() * (table.spend > 0).mean()
    )
    noise = model.noise_weight_ * shares / np.ptp(model.noise_box_, axis=0).prod()
    density = (model.weights_ @ clusters + noise) / rows.spend
    assert_allclose(model.score_samples(rows), np.log(density), rtol=1e-9)

    # The probability of a level is the share of the density that the row has with it.
    with_a, with_b = (np.exp(model.score_samples(table.assign(plan=name))) for name in "ab")
    assert_allclose(model.predict_column(table, "plan").plan_proba_a, with_a / (with_a + with_b))
