"""Skewed, non-negative columns with zeros: `log_features`."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import lognorm
from sklearn.metrics import adjusted_rand_score

import daskgmm
from daskgmm import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    GMMClassifier,
    GMMFeatureSplitter,
    GMMOutlierDetector,
)
from tests.tables import blobs, customers, log_density, punched

TABLE, LABELS = customers()
LOGGED = {"log_features": ["spend"], "random_state": 0}
SKEWED = {
    "lognormal": lambda rng, n: rng.lognormal(0, 1.5, n),
    "pareto": lambda rng, n: 1 + rng.pareto(1.5, n),
    "half zero": lambda rng, n: rng.exponential(100, n) * rng.integers(2, size=n),
    "mostly zero": lambda rng, n: rng.lognormal(3, 1, n) * (rng.random(n) < 0.02),
    "counts": lambda rng, n: rng.negative_binomial(0.4, 0.05, n),
}


@pytest.fixture(scope="module")
def model():
    return GaussianMixture(3, **LOGGED).fit(TABLE)


def test_one_column_is_a_lognormal_with_zeros():
    x = TABLE[["spend"]]
    zeros, logs = (x.spend == 0).mean(), np.log(x.spend[x.spend > 0])
    positive = np.log1p(-zeros) + lognorm(logs.std(ddof=0), scale=np.exp(logs.mean())).logpdf(
        x.spend
    )
    expected = np.where(x.spend == 0, np.log(zeros), positive)
    model = GaussianMixture(**LOGGED).fit(x)
    assert_allclose(model.score_samples(x), expected, rtol=1e-5)
    assert_allclose(model.bic(x), -2 * expected.sum() + 3 * np.log(len(x)))


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "EVE", "factor"])
def test_scores_follow_from_the_attributes(kind):
    table = punched(TABLE, 0.1)
    model = GaussianMixture(3, covariance_type=kind, missing="marginalize", **LOGGED).fit(table)
    assert_allclose(model.score_samples(table[:60]), log_density(model, table[:60]), rtol=1e-9)
    assert_allclose(model.lower_bound_, model.score(table), atol=1e-4)
    assert_allclose(model.zero_proba_["spend"], [0.6, 0.3, 0.05], atol=0.04)


def test_logarithms_are_correlated_with_other_columns(model):
    assert model.log_features_ == ["spend"]
    assert_allclose(model.means_[:, 1], [4, 5, 6], atol=0.08)
    assert_allclose(model.covariances_[:, :2, :2], [[[4, 1], [1, 0.41]]] * 3, rtol=0.15)


def test_the_summary_is_in_the_users_units(model):
    summary, by_segment = model.summary(), TABLE.spend.groupby(LABELS)
    assert_allclose(summary.spend_mean, by_segment.mean(), rtol=0.05)
    assert_allclose(summary.spend_sd, by_segment.std(), rtol=0.1)
    assert_allclose(summary.spend_zeros, by_segment.agg(lambda x: (x == 0).mean()), atol=0.01)
    assert_allclose(summary.spend_typical, np.exp([4, 5, 6]), rtol=0.08)


@settings(max_examples=6)
@given(st.floats(-20, 20))
def test_a_unit_changes_no_label(model, log_unit):
    scaled = TABLE.assign(spend=TABLE.spend * np.exp(log_unit))
    other = GaussianMixture(3, **LOGGED).fit(scaled)
    assert_array_equal(other.predict(scaled), model.predict(TABLE))
    shift = log_unit * (TABLE.spend > 0).mean()
    assert_allclose(other.score(scaled) + shift, model.score(TABLE), atol=1e-6)


@pytest.mark.parametrize("kind", SKEWED)
def test_clusters_beside_an_unrelated_skewed_column(kind, recwarn):
    table, labels = blobs(6000)
    table["amount"] = SKEWED[kind](np.random.default_rng(1), len(table))
    model = GaussianMixture(3, log_features="auto", random_state=0)
    assert adjusted_rand_score(labels, model.fit_predict(table)) > 0.95
    assert model.log_features_ == ["amount"] and not recwarn
    # Without the logarithm, the clusters are still found, or the warning names the column.
    found = adjusted_rand_score(labels, model.set_params(log_features=None).fit_predict(table))
    warned = any("log_features=['amount']" in str(each.message) for each in recwarn)
    assert found < 0.9 if warned else found > 0.95


def test_auto_leaves_other_columns():
    rng, n = np.random.default_rng(0), 5000
    table = {
        "normal": rng.normal(100, 10, n),
        "uniform": rng.random(n),
        "flag": rng.random(n) < 0.05,
        "signed": rng.lognormal(size=n) - 1,
        "left": 1000 - rng.lognormal(size=n),
        "far cluster": rng.normal(50 + 20 * (rng.random(n) < 0.1)),
        "rating": rng.integers(6, size=n),
        "code": pd.Categorical(rng.zipf(2, n).clip(max=50)),
    }
    assert GaussianMixture(log_features="auto").fit(pd.DataFrame(table)).log_features_ == []


def test_counts_get_no_spikes():
    rng = np.random.default_rng(0)
    counts = pd.DataFrame({"visits": rng.poisson(1.5, 5000), "x": rng.normal(size=5000)})
    model = GaussianMixture(4, log_features=["visits"], random_state=0).fit(counts)
    frequencies = counts.visits.value_counts(normalize=True)
    best = frequencies @ np.log(frequencies) - np.log(2 * np.pi * np.e) / 2
    assert model.score(counts) < best + 0.1


def test_a_segment_of_only_zeros_scores_new_amounts():
    table = TABLE.assign(spend=TABLE.spend.where(LABELS > 0, 0))
    model = GaussianMixture(3, **LOGGED).fit(table)
    assert model.zero_proba_["spend"][0] > 0.999
    assert model.score_samples(TABLE).min() > -60
    assert adjusted_rand_score(LABELS, model.predict(TABLE)) > 0.95


def test_a_first_zero_in_new_rows_says_nothing():
    model = GaussianMixture(3, missing="marginalize", **LOGGED).fit(TABLE[TABLE.spend > 0])
    zero, hole = TABLE.assign(spend=0.0), TABLE.assign(spend=np.nan)
    assert_allclose(model.predict_proba(zero), model.predict_proba(hole), atol=1e-12)
    assert np.isfinite(model.score(zero))
    assert model.partial_fit(TABLE).zero_proba_["spend"][0] > 0.3


ESTIMATORS = [
    GaussianMixture(3),
    BayesianGaussianMixture(5),
    GaussianMixtureSearch((2, 3, 4), covariance_type="full"),
    GMMClassifier(),
    GMMOutlierDetector(),
    GMMOutlierDetector(3, method="component", max_group_weight=0.35),
    GMMFeatureSplitter(1, columns=["age", "spend"]),
]


@pytest.mark.parametrize("model", ESTIMATORS, ids=repr)
def test_negative_values_and_saving(model, tmp_path):
    negative = TABLE.assign(spend=TABLE.spend.mask(TABLE.index == 7, -2.5))
    with pytest.raises(ValueError, match=r"'spend'.* -2.5"):
        model.set_params(**LOGGED).fit(dd.from_pandas(negative, 2), LABELS)
    model.fit(TABLE, LABELS).save(tmp_path / "model")
    loaded = daskgmm.load(tmp_path / "model")
    assert loaded.log_features_ == ["spend"]
    pd.testing.assert_frame_equal(loaded.transform(TABLE), model.transform(TABLE), check_exact=True)
    pd.testing.assert_frame_equal(loaded.summary(), model.summary())
    if isinstance(model, GMMOutlierDetector):
        assert model.predict(negative)[7] == -1
        assert model.explain(negative).reason[7] == "spend"
    else:
        with pytest.raises(ValueError, match=r"'spend'.* -2.5"):
            model.transform(dd.from_pandas(negative, 2)).compute()


def test_a_column_of_zeros_is_refused():
    with pytest.raises(ValueError, match=r"'spend'.*no value above 0"):
        GaussianMixture(**LOGGED).fit(TABLE.assign(spend=0))


def test_the_detector_flags_neither_zeros_nor_ordinary_large_amounts():
    (new, _), detector = customers(seed=1), GMMOutlierDetector(**LOGGED).fit(TABLE)
    flagged = detector.predict(new) < 0
    assert max(flagged[new.spend == 0].mean(), flagged[new.spend > 600].mean()) < 0.05
    assert (detector.predict(new.assign(spend=1e6)) < 0).all()


@pytest.mark.parametrize("output", ["soft", "hard", "masked"])
@pytest.mark.parametrize(
    "template", [None, BayesianGaussianMixture(4), GaussianMixtureSearch((1, 2, 3))]
)
def test_the_splitter_cuts_in_the_users_units(output, template):
    rng = np.random.default_rng(0)
    x = np.exp(rng.normal(np.log([10, 1000]).repeat(1000), 0.5))
    table = pd.DataFrame({"spend": [*x, *np.zeros(500), np.nan]})
    options = {"output": output, "mixture": template, "missing": "marginalize"}
    splitter = GMMFeatureSplitter(**options, **LOGGED).fit(table)
    assert_allclose(splitter.cut_points_["spend"], [100], rtol=0.25)
    assert_allclose(splitter.summary()["mean"], np.exp(0.125) * np.array([10, 1000]), rtol=0.05)
    assert_allclose(splitter.gmms_["spend"].score_samples(table[-2:-1]), np.log(0.2), atol=0.01)
    parts = splitter.transform(table)
    assert_allclose(splitter.inverse_transform(parts), table, rtol=1e-9)
    if output == "hard":
        assert_array_equal(parts.spend_component[:-1], table.spend[:-1] > 100)
        assert_allclose(parts.spend_z[:2000].std(), 1, atol=0.03)


@pytest.mark.parametrize("log_features", [None, "auto"])
def test_a_skewed_charge_on_a_large_base_is_named(log_features):
    table, _ = blobs(5000)
    table["bill"] = 1000 + np.random.default_rng(1).lognormal(0, 1.5, len(table))
    with pytest.warns(UserWarning, match="'bill' is skewed.*subtracting any base"):
        GaussianMixture(3, log_features=log_features, random_state=0).fit(table)


def test_unequal_clusters_far_from_zero_are_no_skew(recwarn):
    rng = np.random.default_rng(0)
    GaussianMixture(2).fit(
        rng.uniform(100, 103, (3000, 2)) + [12, 0] * (rng.random((3000, 1)) < 0.15)
    )
    assert not recwarn
