"""Default fits find the clusters, on tables whose likelihood rewards something else."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score

from benchmarks.clusters import MISLEADING, survey, weak_items
from benchmarks.data import blobs
from benchmarks.quality import outcome
from daskgmm import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch
from daskgmm._summaries.heaps import heap_bound

LEAST_ARI = {
    "questionnaire": 0.8,
    "detection limit": 0.85,
    "skewed count": 0.9,
    "telling count": 0.97,
    "fill value": 0.99,
    "survey": 0.93,
    "dense clump": 0.7,
    "concentric": 0.97,
}


@pytest.mark.filterwarnings("ignore:.*(all have the value|skewed)")
@pytest.mark.parametrize("seed", [11, 12])
@pytest.mark.parametrize("name", LEAST_ARI)
def test_the_clusters_are_found(name, seed):
    assert outcome(MISLEADING[name](seed), seed)[0] > LEAST_ARI[name]


def test_many_weak_items():
    assert outcome(weak_items(13, n=2000, d=400, k=3), 13)[0] > 0.9


def test_survey_weights_add_no_components():
    case = survey(14, n=900, d=4)
    search = GaussianMixtureSearch(range(1, 7), covariance_type="full", random_state=14)
    assert search.fit(case.X, sample_weight=case.sample_weight).best_params_["n_components"] == 3
    bayes = BayesianGaussianMixture(8, random_state=14).fit(
        case.X, sample_weight=case.sample_weight
    )
    assert (bayes.weights_ > 0.01).sum() == 3


def test_the_scale_of_weights_does_not_switch_the_prior_off():
    X, _ = blobs(15, (12, 12), 6 * np.eye(2, 6))
    plain, heavy = (
        GaussianMixture(2, random_state=15).fit(X, sample_weight=np.full(24, w)) for w in (1, 700)
    )
    assert_allclose(heavy.covariances_, plain.covariances_, rtol=1e-9)


def test_the_search_gives_small_counts_no_component_for_each_level():
    X, labels = blobs(16, (700, 700), [[0], [6]])
    X = np.c_[X, np.random.default_rng(16).negative_binomial(0.7, 0.5, len(X))]
    search = GaussianMixtureSearch(range(1, 6), log_features=[], random_state=16).fit(X)
    assert adjusted_rand_score(labels, search.predict(X)) > 0.95


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag"])
def test_a_column_that_few_rows_have_reaches_its_own_optimum(covariance_type):
    X, labels = blobs(17, (60_000, 60_000), [[0, 0], [9, 3]])
    rare = np.random.default_rng(17).random(len(X)) < 0.002
    X[~rare, 1] = np.nan
    model = GaussianMixture(
        2, covariance_type=covariance_type, missing="marginalize", random_state=17
    )
    own = [X[rare & (labels == j), 1].mean() for j in range(2)]
    assert_allclose(model.fit(X).means_[:, 1], own, atol=0.03)


def test_a_column_that_is_seen_only_where_another_is_high():
    rng = np.random.default_rng(18)
    x = rng.normal(size=50_000)
    y, seen = rng.normal(3 - 1.5 * x), x > 2
    model = GaussianMixture(missing="marginalize").fit(np.c_[x, np.where(seen, y, np.nan)])
    slope = model.covariances_[0, 0, 1] / model.covariances_[0, 0, 0]
    assert_allclose(slope, np.polyfit(x[seen], y[seen], 1)[0], rtol=1e-3)


def test_a_log_scaled_column_that_is_nearly_always_zero():
    X, labels = blobs(19, (40_000, 40_000), [[0, 1], [9, 4]], [1, 0.5])
    rare = np.random.default_rng(19).random(len(X)) < 0.003
    model = GaussianMixture(2, log_features=[1], random_state=19).fit(
        np.c_[X[:, 0], np.exp(X[:, 1]) * rare]
    )
    own = [X[rare & (labels == j), 1] for j in range(2)]
    assert_allclose(model.means_[:, 1], [each.mean() for each in own], atol=0.02)
    assert_allclose(model.covariances_[:, 1, 1], [each.var() for each in own], rtol=0.05)


def test_a_city_and_its_region_are_one_piece_of_evidence():
    X, labels = blobs(20, (1000, 1000), [[0, 0], [5, 0]])
    city = np.random.default_rng(20).integers(24, size=len(X))
    places = {"city": city, "region": city // 6, "country": city // 12}
    table = pd.DataFrame(X).assign(**{name: pd.Categorical(own) for name, own in places.items()})
    model = GaussianMixture(2, random_state=20).fit(table)
    assert adjusted_rand_score(labels, model.predict(table)) > 0.95
    assert_allclose(model.category_proba_["region"], 0.25, atol=0.05)


def test_columns_that_only_mostly_agree_are_separate_evidence():
    rng = np.random.default_rng(21)
    labels = rng.integers(3, size=1500)
    answers = np.where(
        rng.random((1500, 4)) < 0.9, labels[:, None], rng.integers(3, size=(1500, 4))
    )
    found = GaussianMixture(3, categorical_features=range(4), random_state=21).fit_predict(answers)
    assert adjusted_rand_score(labels, found) > 0.95


@pytest.mark.parametrize("covariance_type", ["VEI", "VEE", "VEV"])
def test_an_unseen_one_hot_level_does_not_send_rows_to_the_widest_cluster(covariance_type):
    X, labels = blobs(22, (600, 600), [[0, 0], [12, 0]], [[1], [2]])
    levels = np.eye(4)[np.random.default_rng(22).integers(3, size=len(X))]
    with pytest.warns(UserWarning, match="constant"):
        model = GaussianMixture(2, covariance_type=covariance_type, random_state=22).fit(
            np.c_[X, levels]
        )
    assert (model.predict(np.c_[X, np.eye(4)[[3] * len(X)]]) == labels).mean() > 0.99


def test_a_stream_lets_go_of_its_first_batchs_levels():
    rng = np.random.default_rng(23)
    model = GaussianMixture(2, forgetting=0.3, random_state=23)
    model.partial_fit(np.c_[rng.choice([0.0, 30.0], 300), rng.normal(size=300)])
    for seed in range(30):
        X, labels = blobs(seed, (200, 200), [[11, 0], [19, 0]])
        model.partial_fit(X)
    assert adjusted_rand_score(labels, model.predict(X)) > 0.98
    assert_allclose(model.covariances_[:, 0, 0], 1, rtol=0.3)


def test_a_wide_ridge_is_not_taken_for_a_repeated_value(recwarn):
    GaussianMixture(reg_covar=1.0).fit(np.random.default_rng(24).normal(0, 0.3, (500, 2)))
    assert not recwarn


def test_one_negative_value_fails_a_batch_only_if_the_user_named_its_column():
    X, labels = blobs(25, (500, 500), [[0, 0], [9, 0]])
    X[:, 1] = np.exp(X[:, 1])
    new = X.copy()
    new[0, 1] = -3
    model = GaussianMixture(2, log_features="auto", random_state=25).fit(X)
    assert model.log_features_ == [1]
    assert (model.predict(new) == labels).all()
    assert model.score_samples(new).argmin() == 0
    assert (model.partial_fit(new).predict(X) == labels).all()
    with pytest.raises(ValueError, match="negative value -3"):
        GaussianMixture(2, log_features=[1]).fit(X).predict(new)


def test_a_catalogues_values_still_form_clusters():
    """Each product has one price, so nearly every value is a heap."""
    rng = np.random.default_rng(15)
    prices = np.array([49, 55, 139, 140, 149, 152, 160, 320, 330, 345])
    shares = np.array([1, 20, 1, 18, 22, 1, 17, 1, 18, 1]) / 100
    price = rng.choice(prices, 3000, p=shares)
    X = np.column_stack([price, rng.normal(size=3000)])
    found = GaussianMixture(3, random_state=15).fit(X)
    assert adjusted_rand_score(np.digitize(price, [100, 250]), found.predict(X)) > 0.99
    assert (found.covariances_[:, 0, 0] < price.var() / 4).all()


def test_a_heap_on_the_lowest_value_keeps_its_bound_beside_a_dip():
    levels, counts = np.arange(12.0), np.array([300.0, 60, *[150] * 10])
    corners, least_sds = heap_bound(levels, counts, sd=3.5, scale=3.5, is_count=True)
    assert np.interp(0, corners, least_sds) > 1


@pytest.mark.parametrize("seed", range(4))
def test_a_column_of_far_clumps_does_not_widen_a_small_cluster_in_the_others(seed):
    rng = np.random.default_rng(seed)
    small = np.arange(230) < 30
    dates = 10_000 * rng.integers(1, 13, 230) + rng.integers(77, 81, 230)  # month, 00 and year
    X = np.column_stack([dates, rng.normal(size=(230, 5)) + 20 * small[:, None]])
    model = GaussianMixture(2, random_state=seed).fit(X)
    assert adjusted_rand_score(small, model.predict(X)) == 1
    assert model.covariances_.diagonal(axis1=1, axis2=2)[:, 1:].max() < 2.5
