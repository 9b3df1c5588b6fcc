"""The groups' mixtures, against closed forms, scikit-learn and the truth."""

import numpy as np
import pandas as pd
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose
from sklearn.decomposition import FactorAnalysis

from daskgmm import GaussianMixture, GaussianMixtureSearch, PerGroup
from daskgmm._groups import fit
from tests.groups.data import FEATURES, MIXED, mixed, sensors
from tests.helpers import TYPES


def two(**parameters):
    return GaussianMixture(2, random_state=0, **parameters)


def loop_score(fitted, new, k=2):
    total = 0.0
    for key, rows in fitted.groupby("key"):
        own = sklearn.mixture.GaussianMixture(k, random_state=0).fit(rows[FEATURES])
        total += own.score_samples(new.loc[new["key"] == key, FEATURES]).sum()
    return total / len(new)


@pytest.mark.parametrize("pooling", [0.5, 30])
def test_pooling_adds_that_many_rows_of_the_whole(pooling):
    table = sensors([1, 4, 200], apart=3)
    model = PerGroup(GaussianMixture(reg_covar=0.1), "key", pooling=pooling).fit(table)
    mean, covariance = table[FEATURES].mean(), table[FEATURES].cov(ddof=0)
    for key, rows in table.groupby("key")[FEATURES]:
        own, total = model.model_for(key), len(rows) + pooling
        wanted = (rows.sum() + pooling * mean) / total
        scatter = (rows - wanted).T @ (rows - wanted)
        scatter += pooling * (covariance + np.outer(mean - wanted, mean - wanted))
        assert_allclose(own.means_[0], wanted)
        assert_allclose(own.covariances_[0], scatter / total + 0.1 * np.eye(2))
        assert own.weight_seen_ == len(rows)
    assert model.pooling_ == pooling


@pytest.mark.parametrize("covariance_type", TYPES)
def test_without_pooling_each_group_has_scikit_learns_fit(covariance_type):
    table = sensors([60, 150, 300], seed=1, apart=50)
    options = {"covariance_type": covariance_type, "reg_covar": 1e-3, "tol": 1e-10}
    model = PerGroup(two(**options), "key", pooling=0).fit(table)
    for key, rows in table.groupby("key")[FEATURES]:
        own = model.model_for(key)
        theirs = sklearn.mixture.GaussianMixture(2, random_state=0, **options).fit(rows)
        assert_allclose(own.score_samples(rows), theirs.score_samples(rows), atol=1e-3)
        assert own.lower_bound_ == pytest.approx(theirs.lower_bound_)
        assert own.means_[0, 0] < own.means_[1, 0]


@pytest.mark.parametrize("covariance_type", ["full", "diag", "tied", "VEE", "EVI"])
def test_any_columns_and_types_reach_the_optimum_of_a_single_fit(covariance_type):
    table = mixed([500, 700])
    options = MIXED | {"covariance_type": covariance_type, "tol": 1e-8, "reg_covar": 1e-6}
    model = PerGroup(GaussianMixture(2, **options), "key", pooling=0).fit(table)
    for key, rows in table.groupby("key"):
        own, single = (
            model.model_for(key),
            GaussianMixture(2, **options).fit(rows.drop(columns="key")),
        )
        assert own.score(rows) == pytest.approx(single.score(rows), abs=2e-3)
        assert own.score(rows) == pytest.approx(own.lower_bound_, abs=1e-4)
        assert_allclose(own.covariances_, single.covariances_, atol=0.02)


@pytest.mark.filterwarnings("ignore:The best n_components")  # of the model of all rows
@pytest.mark.parametrize("pooling", [0, 1])
def test_each_group_gets_factors_of_its_own(pooling):
    rng = np.random.default_rng(0)
    parts = [rng.normal(size=(300, q)) @ rng.normal(size=(q, 8)) for q in (1, 2)]
    table = pd.DataFrame(rng.normal(np.vstack(parts), 0.7)).assign(key=np.arange(600) // 300)
    search = GaussianMixtureSearch(
        1, covariance_type=["diag", "factor"], n_factors=[1, 2], tol=1e-7
    )
    model = PerGroup(search, "key", pooling=pooling).fit(table)
    for key, rows in table.groupby("key"):
        q, values = 2 if pooling else key + 1, rows.drop(columns="key")
        assert model.model_for(key).loadings_.shape == (1, 8, q)
        theirs = FactorAnalysis(q, tol=1e-5, svd_method="lapack").fit(values).score(values)
        assert model.score(rows) == pytest.approx(theirs, abs=0.03 if pooling else 1e-3)


@pytest.mark.parametrize("pooling", [0, "auto"])
def test_latent_classes_need_no_numeric_column(pooling):
    rng = np.random.default_rng(0)
    keys, classes = rng.integers(2, size=(2, 1200))
    answers = (rng.random((1200, 5)) < 0.1) ^ classes[:, None] ^ np.outer(keys, [1, 1, 0, 0, 0])
    table = pd.DataFrame(answers).astype("category").add_prefix("q").assign(key=keys)
    found = PerGroup(two(), "key", pooling=pooling).fit(table).predict(table)
    for key in 0, 1:
        assert abs((found == classes)[keys == key].mean() - 0.5) > 0.47


@pytest.mark.parametrize("apart", [0, 1, 100])
def test_automatic_pooling_beats_one_model_and_a_loop(apart):
    fitted, new = (sensors([25] * 40, apart, apart, rows_seed) for rows_seed in (0, 1))
    model = PerGroup(two(), "key").fit(fitted)
    assert model.score(new) > max(model.global_.score(new) - 0.01, loop_score(fitted, new) + 0.1)
    assert model.pooling_ > 30 if apart == 0 else model.pooling_ < 5


def test_automatic_pooling_keeps_up_with_a_loop_on_unrelated_groups():
    rng = np.random.default_rng(0)
    centres, sds = rng.normal(0, 20, (12, 3, 2)), np.exp(rng.normal(0, 0.7, (12, 3, 2)))
    at = rng.integers(12, size=9000), rng.integers(3, size=9000)
    table = pd.DataFrame(rng.normal(centres[at], sds[at]), columns=FEATURES).assign(key=at[0])
    fitted, new = table[:4500], table[4500:]
    model = PerGroup(GaussianMixture(3, random_state=0), "key").fit(fitted)
    assert model.score(new) > loop_score(fitted, new, 3) - 0.005


def test_a_tiny_group_stays_wide_where_large_ones_need_no_pooling():
    rng, keys = np.random.default_rng(7), np.repeat(np.arange(9), [150] * 8 + [2])
    sds = np.append(np.geomspace(0.01, 100, 8), 30)
    fitted, new = (
        pd.DataFrame(rng.normal(0, sds[keys, None], (len(keys), 2))).assign(key=keys)
        for _ in range(2)
    )
    model = PerGroup(GaussianMixture(), "key").fit(fitted)
    assert model.pooling_ < 0.01
    assert np.linalg.eigvalsh(model.model_for(8).covariances_).min() > 30
    assert model.score_samples(new).min() > -25


def test_a_component_means_the_same_in_every_group():
    shares = [0.0, 0.05, 0.3, 0.5, 0.9, 1.0]
    summary = PerGroup(two(), "key").fit(sensors([400] * 6, 2, 0.3, shares=shares)).summary()
    upper = summary[summary["component"] == 1]
    assert_allclose(upper["weight"], shares, atol=0.05)
    assert_allclose(upper["a_mean"], 8, atol=1)
    assert_allclose(summary.groupby("key")["rows"].sum(), 400)


@pytest.mark.filterwarnings("ignore:The best n_components")  # of the model of all rows
def test_a_search_without_pooling_chooses_for_each_group():
    table = sensors([200, 200, 200, 5], shares=[0, 0.5, 1, 0], apart=20)
    table.loc[table["key"] == 2, "b"] = np.random.default_rng(0).normal(0, 5, 200)
    search = GaussianMixtureSearch([1, 2, 3, 9], covariance_type=["full", "diag"], random_state=0)
    model = PerGroup(search, "key", pooling=0).fit(table)
    chosen = model.summary().groupby("key")["covariance_type"].agg(["size", "first"])
    assert chosen.to_numpy().tolist()[:3] == [[1, "full"], [2, "full"], [1, "diag"]]
    proba = model.predict_proba(table)
    for key, rows in table.groupby("key"):
        own = model.model_for(key)
        assert_allclose(proba[rows.index, : own.n_components], own.predict_proba(rows), atol=1e-12)
        assert not proba[rows.index, own.n_components :].any()


@pytest.mark.parametrize("pooling", [0, 5])
def test_a_weight_of_two_is_the_row_twice(pooling):
    table = sensors([40, 80], apart=1)
    table["w"] = np.random.default_rng(0).integers(3, size=len(table))
    repeated = table.loc[table.index.repeat(table["w"])].drop(columns="w")
    weighted = PerGroup(two(tol=1e-12), "key", pooling=pooling).fit(table, sample_weight="w")
    plain = PerGroup(two(tol=1e-12), "key", pooling=pooling).fit(repeated)
    pd.testing.assert_frame_equal(weighted.summary(), plain.summary(), rtol=1e-5)
    assert weighted.score(table, sample_weight="w") == pytest.approx(plain.score(repeated))


def test_a_large_group_is_sampled_and_ends_on_all_its_rows(monkeypatch):
    monkeypatch.setattr(fit, "MOST_ROWS", 300)
    table = sensors([3000, 100, 2900], apart=5)
    model = PerGroup(GaussianMixture(), "key", pooling=0).fit(table)
    summary = model.summary()
    assert_allclose(summary[["a_mean", "b_mean"]], table.groupby("key").mean())
    assert_allclose(summary["a_sd"], table.groupby("key")["a"].std(ddof=0), rtol=1e-6)
    assert_allclose(summary["rows"], [3000, 100, 2900])


def test_groups_that_cannot_be_fitted_get_the_whole_and_one_warning():
    table = sensors([100, 1, 30, 30, 30, 100])
    table.loc[table["key"] == 2, FEATURES] = 1.0
    table.loc[table["key"] == 3, "a"] = np.nan
    table.loc[table["key"] == 4, "b"] = 2.0
    model = PerGroup(two(missing="marginalize", reg_covar=0), "key", pooling=0)
    with pytest.warns(
        UserWarning, match=r"4 of 6 groups could not be fitted.*\[1, 2, 3, 4\]"
    ) as seen:
        model.fit(table)
    assert len(seen) == 1
    notes = model.summary().groupby("key")["note"].first()
    for note, part in zip(
        notes, ["", "too few", "too few", "no values", "singular", ""], strict=True
    ):
        assert part in note and bool(part) == bool(note)
    failed = table[table["key"].between(1, 4)]
    assert_allclose(model.score_samples(failed), model.global_.score_samples(failed))
    assert not PerGroup(two(missing="marginalize"), "key").fit(table).summary()["note"].any()
