"""Questions about categories and log-scaled columns, against sums and integrals."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from daskgmm import BayesianGaussianMixture, GaussianMixture, GMMClassifier, GMMOutlierDetector
from tests.tables import PLANS, customers, punched

TABLE, LABELS = customers()
INCOMPLETE = punched(TABLE[:400], 0.2)
OPTIONS = {"log_features": ["spend"], "missing": "marginalize", "random_state": 0}


@pytest.fixture(scope="module", params=["full", "diag", "factor"])
def model(request):
    return GaussianMixture(3, covariance_type=request.param, **OPTIONS).fit(TABLE)


def along(model, row, name, values):
    """The log density of one row, with each of some values in a column."""
    return model.score_samples(INCOMPLETE.iloc[[row] * len(values)].assign(**{name: values}))


def test_a_category_given_the_others(model):
    found = model.predict_column(INCOMPLETE.drop(columns="plan"), "plan")
    expected = softmax(
        [model.score_samples(INCOMPLETE.assign(plan=plan)) for plan in PLANS], axis=0
    ).T
    assert list(found) == ["plan", "plan_proba_basic", "plan_proba_pro", "plan_proba_team"]
    assert_allclose(found.iloc[:, 1:], expected, atol=1e-9)
    assert found.plan.dtype == TABLE.plan.dtype
    assert_array_equal(found.plan, PLANS[expected.argmax(axis=1)])
    with pytest.raises(ValueError, match="no quantiles"):
        model.predict_column(INCOMPLETE, "plan", [0.5])


def test_a_log_scaled_column_and_a_number_given_the_others(model):
    spending = model.predict_column(INCOMPLETE, "spend", [0.1, 0.5, 0.9])
    ages = model.predict_column(INCOMPLETE, "age")
    logs, step = np.linspace(-2, 13, 6001, retstep=True)
    x, years = np.append(0, np.exp(logs)), np.linspace(0, 70, 1401)
    for row in range(8):
        mass = softmax(along(model, row, "spend", x) + np.append(0, logs + np.log(step)))
        mean, quantiles = mass @ x, x[np.searchsorted(mass.cumsum(), [0.1, 0.5, 0.9])]
        assert_allclose(spending.iloc[row, :2], [mean, np.sqrt(mass @ (x - mean) ** 2)], rtol=1e-6)
        assert_allclose(spending.iloc[row, 2:], quantiles, rtol=3e-3)
        assert_allclose(ages.age_mean[row], softmax(along(model, row, "age", years)) @ years)


def test_explanations_agree_with_predictions_and_imputations(model):
    found = model.explain(dd.from_pandas(INCOMPLETE, 3)).compute()
    filled = model.impute(dd.from_pandas(INCOMPLETE, 3)).compute()
    assert filled.dtypes.equals(INCOMPLETE.dtypes)
    pd.testing.assert_frame_equal(filled.mask(INCOMPLETE.isna()), INCOMPLETE)
    for name in TABLE:
        expected, missing = (
            model.predict_column(INCOMPLETE, name).iloc[:, 0],
            INCOMPLETE[name].isna(),
        )
        pd.testing.assert_series_equal(found[f"{name}_expected"], expected, check_names=False)
        pd.testing.assert_series_equal(filled[name][missing], expected[missing], check_names=False)
        assert_array_equal(found[f"{name}_surprise"].isna(), missing)
    proba = model.predict_column(INCOMPLETE, "plan").iloc[:, 1:].to_numpy()
    own = proba[np.arange(len(INCOMPLETE)), INCOMPLETE.plan.cat.codes]
    has = INCOMPLETE.plan.notna()
    assert_allclose(found.plan_surprise[has], np.log(proba.max(axis=1) / own)[has], atol=1e-9)


@pytest.mark.parametrize(
    "kind", [GaussianMixture(3), BayesianGaussianMixture(4), GMMOutlierDetector()]
)
def test_the_odd_cell_is_the_reason(kind):
    model, rows = kind.set_params(**OPTIONS).fit(TABLE), TABLE[TABLE.spend > 0][:300]
    assert (model.explain(rows.assign(plan="new")).reason == "plan").mean() > 0.98
    assert (model.explain(rows.assign(spend=rows.spend * 200)).reason == "spend").mean() > 0.98
    assert (model.explain(rows).plan_expected == PLANS[LABELS[rows.index]]).mean() > 0.95


def test_synthetic_rows_are_like_the_real_ones():
    rng = np.random.default_rng(0)
    bonus = 1000 * np.ceil(rng.lognormal(0.5, 1, len(TABLE))).astype(int)
    table = TABLE.assign(bonus=bonus * (rng.random(len(TABLE)) < 0.3), vip=LABELS == 2)
    table = table.astype({"plan": "string"})
    options = {"categorical_features": ["plan", "vip"], "log_features": ["spend", "bonus"]}
    model = GaussianMixture(3, random_state=0, **options).fit(table)
    for rows, labels in (
        model.sample(20_000, as_frame=True),
        model.sample(20_000, 7000, as_frame=True),
    ):
        rows, labels = dd.compute(rows, labels)
        assert rows.dtypes.equals(table.dtypes)
        assert (rows.bonus % 1000 == 0).all()
        assert rows[["spend", "bonus"]].min().tolist() == [0, 0]
        assert_allclose((rows.bonus == 0).mean(), (table.bonus == 0).mean(), atol=0.01)
        assert_allclose((rows.spend == 0).groupby(labels).mean(), [0.6, 0.3, 0.05], atol=0.04)
        shares = pd.crosstab(labels, rows.plan, normalize="index")
        assert_allclose(shares, model.category_proba_["plan"], atol=0.02)


def test_arrays_of_rows_have_the_users_levels(model):
    for rows, _ in model.sample(50), model.sample(50, chunks=20):
        rows = np.asarray(rows)
        assert set(rows[:, 0]) == set(PLANS)
        assert set(rows[:, 3]) == {10, 20, 30, 40}
        assert np.isfinite(model.score(pd.DataFrame(rows, columns=TABLE.columns)))


@pytest.mark.parametrize("known", [{"plan": "pro", "age": 27.5}, {"spend": 0}, {"spend": 150.0}])
def test_rows_given_levels_and_log_scaled_values(model, known):
    rows, _ = model.sample(30_000, given=known, as_frame=True, random_state=1)
    row = pd.DataFrame({name: [known.get(name, np.nan)] for name in TABLE})
    for name in TABLE:
        expected = model.predict_column(row, name).iloc[0]
        if name in known:
            assert (rows[name] == known[name]).all()
        elif name in model.categories_:
            shares = rows[name].value_counts(normalize=True).sort_index()
            assert_allclose(shares, expected.iloc[1:].astype(float), atol=0.015)
        else:
            mean, sd = expected
            assert_allclose([rows[name].mean(), rows[name].std()], [mean, sd], atol=0.05 * sd)


@pytest.mark.parametrize(
    ("known", "message"),
    [({"plan": "gold"}, "its levels are"), ({"plan": ["pro"]}, "levels"), ({"spend": -1}, "never")],
)
def test_impossible_givens(model, known, message):
    with pytest.raises(ValueError, match=message):
        model.sample(given=known)


def test_drawn_missing_values_follow_their_rows(model):
    table = TABLE.astype({"plan": object}).assign(plan=None, spend=np.nan)
    filled = model.impute(table, draw=True, random_state=0)
    assert_allclose((filled.plan == PLANS[LABELS]).mean(), 0.8, atol=0.03)
    assert_allclose((filled.spend == 0).groupby(LABELS).mean(), [0.6, 0.3, 0.05], atol=0.06)
    polars = model.impute(pl.from_pandas(INCOMPLETE.astype({"region": float})))
    assert polars["plan"].to_list() == model.impute(INCOMPLETE).plan.tolist()


def test_the_classifier_and_latent_classes_draw_too():
    classifier = GMMClassifier(**OPTIONS).fit(TABLE, LABELS)
    _, classes = classifier.sample(5000, given={"plan": "team"}, as_frame=True)
    assert_allclose((classes == 2).mean(), 0.8, atol=0.04)
    answers = pd.DataFrame({i: PLANS[(LABELS + (TABLE.score % 1 < i / 20)) % 3] for i in range(4)})
    model = GaussianMixture(3, categorical_features=range(4), random_state=0).fit(answers)
    rows, _ = model.sample(500, given={0: "pro"}, as_frame=True)
    assert (rows[1] == "pro").mean() > 0.85
    assert (model.explain(answers)["0_expected"] == answers[0]).mean() > 0.9
