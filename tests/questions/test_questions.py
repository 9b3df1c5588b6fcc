"""`explain` and `predict_column`, against Gaussian algebra by hand and numerical integration."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp, softmax

from benchmarks.data import benchmark_data
from daskgmm import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    GMMOutlierDetector,
)
from daskgmm._questions.distributions import Numbers
from tests.helpers import TYPES, counted, frame, with_holes, write_parts
from tests.mixture_truth import by_hand, conditionals

KINDS = [*TYPES, "factor"]


@pytest.fixture(scope="module")
def table():
    return frame(centres=((0, 0, 0), (4, 1, 3), (1, 5, -2)), sizes=(200, 200, 200))[0]


@pytest.fixture(scope="module")
def model(table):
    return GaussianMixture(3, missing="marginalize", random_state=0).fit(table)


@pytest.mark.parametrize("kind", KINDS)
@given(
    seed=st.integers(0, 99),
    d=st.integers(1, 6),
    k=st.integers(1, 3),
    n=st.sampled_from([1, 5, 37]),
    share=st.sampled_from([0, 0.3]),
)
def test_explain_is_the_algebra_of_each_cell(kind, seed, d, k, n, share):
    model, covariances = by_hand(kind, k, d, seed)
    X = with_holes(model.sample(n, random_state=seed)[0], share, seed)
    found = model.explain(X)
    for row in {0, n // 2, n - 1}:
        surprises = np.full(d, np.nan)
        for i in range(d):
            weights, means, sds = conditionals(model, covariances, X[row], i)
            assert found[f"x{i}_expected"][row] == pytest.approx(weights @ means, rel=1e-7)
            if not np.isnan(X[row, i]):
                own = logsumexp(stats.norm.logpdf(X[row, i], means, sds), b=weights)
                surprises[i] = np.log(weights @ stats.norm.pdf(0, 0, sds)) - own
        np.testing.assert_allclose(found.filter(like="_surprise").iloc[row], surprises, atol=1e-8)
        if np.isnan(surprises).all():
            assert pd.isna(found["reason"][row])
        else:
            assert found["reason"][row] == f"x{np.nanargmax(surprises)}"


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 99), d=st.integers(1, 5), k=st.integers(1, 4))
def test_predict_column_is_the_conditional_mixture(kind, seed, d, k):
    model, covariances = by_hand(kind, k, d, seed)
    X, i = with_holes(model.sample(3, random_state=seed)[0], 0.2, seed), seed % d
    levels = [1e-9, 0.05, 0.5, 0.9, 1 - 1e-9]
    found = model.predict_column(X, i, levels).to_numpy()
    for row, (mean, sd, *quantiles) in zip(X, found, strict=True):
        weights, means, sds = conditionals(model, covariances, row, i)
        assert mean == pytest.approx(weights @ means, rel=1e-7)
        assert sd**2 == pytest.approx(weights @ (sds**2 + (means - mean) ** 2), rel=1e-7)
        for level, quantile in zip(levels, quantiles, strict=True):
            assert weights @ stats.norm.cdf(quantile, means, sds) == pytest.approx(level, 1e-6)
            assert weights @ stats.norm.sf(quantile, means, sds) == pytest.approx(1 - level, 1e-6)


@pytest.mark.parametrize(
    "estimator",
    [
        GaussianMixture(3, covariance_type="VEV"),
        GaussianMixture(3, noise=True),
        BayesianGaussianMixture(n_components=4),
        GaussianMixtureSearch([2, 3, 4], covariance_type="full"),
    ],
    ids=["mclust", "noise", "bayesian", "search"],
)
def test_predict_column_integrates_the_density(table, estimator):
    strays = pd.DataFrame(np.random.default_rng(0).uniform(-9, 12, (40, 3)), columns=table.columns)
    X = pd.concat([table, strays]) if getattr(estimator, "noise", False) else table
    fitted = estimator.set_params(random_state=0).fit(X)
    row = pd.DataFrame({"a": [3.5], "c": [-1.0]})
    found = fitted.predict_column(row, "b", [0.02, 0.7]).iloc[0]
    b = np.linspace(-12, 15, 200_001)
    if hasattr(fitted, "noise_box_"):
        b = np.linspace(*fitted.noise_box_[:, 1], 200_001)
    shares = softmax(fitted.score_samples(pd.DataFrame({"a": 3.5, "b": b, "c": -1.0})))
    mean = shares @ b
    quantiles = np.interp([0.02, 0.7], shares.cumsum(), b)
    np.testing.assert_allclose(
        found, [mean, (shares @ (b - mean) ** 2) ** 0.5, *quantiles], atol=1e-3
    )
    assert list(found.index) == ["b_mean", "b_sd", "b_q0.02", "b_q0.7"]
    assert fitted.explain(row.assign(b=9.0))["b_expected"][0] == pytest.approx(found["b_mean"])


@pytest.mark.parametrize("level", [1e-250, 1e-12, 0.01, 0.5, 0.9, 1 - 1e-9])
@pytest.mark.parametrize("small", [False, True])
def test_quantiles_far_into_the_tails(level, small):
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.full(5, 0.3), 101).T
    means, sds = rng.normal(0, 3, (5, 101)), rng.lognormal(0, 1, (5, 101))
    found = Numbers(weights, means, sds).quantile(level, small)
    tail = stats.norm.cdf if level <= 0.5 else stats.norm.sf
    shares = (weights * tail(found, means, sds)).sum(axis=0)
    np.testing.assert_allclose(shares, min(level, 1 - level), rtol=1e-11)
    assert Numbers(weights[:, 7:8], means[:, 7:8], sds[:, 7:8]).quantile(level, small) == found[7]


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_rows_that_all_lack_the_same_cells_get_what_they_would_among_others(covariance_type):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 5)) @ rng.normal(size=(5, 5)) * [1, 1e6, 1e-4, 1, 1] + 50
    model = GaussianMixture(3, covariance_type=covariance_type, missing="marginalize")
    model.set_params(random_state=0).fit(X)
    for absent in [1], [0, 3], [0, 1, 2, 4]:
        incomplete = X[:40].copy()
        incomplete[:, absent] = np.nan
        among_others = model.explain(np.vstack([incomplete, X[:1]]))[:-1]
        pd.testing.assert_frame_equal(model.explain(incomplete), among_others, rtol=1e-8, atol=1e-9)


def test_quantiles_of_far_and_narrow_modes():
    model = GaussianMixture(3, covariance_type="diag")
    model.weights_, model.means_ = (
        np.array([0.3, 0.4, 0.3]),
        np.array([[-1e6, 0], [0, 0], [1e9, 0]]),
    )
    model.covariances_ = np.array([[1e-6, 1], [1, 1], [1e4, 1]])
    found = model.predict_column(np.zeros((1, 1)), 0, [0.15, 0.6, 0.85]).iloc[0, 2:]
    np.testing.assert_allclose(found, [-1e6, stats.norm.ppf(0.75), 1e9], rtol=1e-11)


@pytest.mark.parametrize(
    "estimator",
    [GaussianMixture(4), GaussianMixture(4, noise=True), GMMOutlierDetector()],
    ids=["mixture", "noise", "detector"],
)
def test_the_moved_cell_is_named_whatever_the_units(estimator):
    units = 10.0 ** np.arange(-3, 5)
    X = benchmark_data(8000, 8, 4, separation=4)[0] * units
    fitted, rng = estimator.set_params(random_state=0).fit(X), np.random.default_rng(0)
    moved = rng.integers(8, size=len(X))
    X[np.arange(len(X)), moved] += 8 * units[moved] * rng.choice([-1, 1], len(X))
    assert (fitted.explain(X)["reason"].cat.codes == moved).mean() > 0.95


def test_a_small_group_is_held_against_the_bulk():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    X[:60, 1:3] += 9, 14
    found = GMMOutlierDetector(random_state=0).fit(X).explain(X[:60])
    assert (found["reason"] == "x2").mean() > 0.9
    assert found["x2_expected"].mean() < 4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sentinel", [-9999.0, 1e9, 1e30, 1e99])
def test_a_sentinel_does_not_change_what_is_expected_of_its_cell(kind, sentinel):
    model = by_hand(kind, 3, 4, seed=1)[0]
    X = model.sample(50, random_state=0)[0]
    expected = model.predict_column(X, 2)["x2_mean"]
    X[:, 2] = sentinel * X[:, 2].std() ** 0.1
    found = model.explain(X)
    assert (found["reason"] == "x2").all()
    np.testing.assert_allclose(found["x2_expected"], expected, rtol=1e-6)


def test_many_chunks_and_float32_give_the_rows_own_answers():
    model = by_hand("full", 5, 30, seed=0)[0]
    X = with_holes(model.sample(2001, random_state=0)[0], 0.02).astype(np.float32)
    found, some = model.explain(X), [0, 863, 864, 2000]
    alone = pd.concat([model.explain(X[[row]].astype(float)) for row in some])
    pd.testing.assert_frame_equal(found.loc[some], alone.set_axis(some), rtol=1e-8)


ASKED = {
    "explain": lambda model, X: model.explain(X),
    "predict_column": lambda model, X: model.predict_column(X, "b", [0.1]),
}


@pytest.mark.parametrize("ask", ASKED.values(), ids=ASKED)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_every_kind_of_input(model, table, ask, tmp_path):
    X = pd.DataFrame(with_holes(table.to_numpy(), 0.1), columns=table.columns)
    truth = ask(model, X)
    files = write_parts(X.assign(note="text")[["note", "c", "b", "a"]], tmp_path)
    lazy = ask(model, files)
    assert lazy.npartitions == files.npartitions
    assert lazy.compute().index.equals(files.compute().index)
    assert (lazy.dtypes == truth.dtypes).all()
    grid = xr.Dataset({name: (("y", "x"), X[name].to_numpy().reshape(20, 30)) for name in X})
    for found in (
        lazy.compute(),
        ask(model, X.to_numpy()),
        ask(model, da.from_array(X.to_numpy(), (170, 2))).compute(),
        ask(model, pl.from_pandas(X)).to_pandas(),
        ask(model, grid).to_dataframe(),
        ask(model, grid.chunk(y=7).to_dataarray().transpose(..., "variable")).to_dataframe(),
    ):
        assert list(found.columns) == list(truth.columns)
        numbers = truth.columns.drop("reason", errors="ignore")
        np.testing.assert_allclose(found[numbers], truth[numbers], rtol=1e-9, atol=1e-12)
        if "reason" in truth:
            reasons = (each["reason"].astype(object).fillna("").tolist() for each in (found, truth))
            assert next(reasons) == next(reasons)
    assert ask(model, X[:0]).shape == (0, truth.shape[1])


@pytest.mark.parametrize("ask", ASKED.values(), ids=ASKED)
def test_questions_are_lazy_and_run_on_workers(model, table, ask, client):
    X = dd.from_pandas(table, 4)
    found = ask(model, X[X["a"] > 3.9])
    pd.testing.assert_frame_equal(found.compute(), ask(model, table[table["a"] > 3.9]))
    assert ask(model, X).divisions == X.divisions


def test_asking_reads_nothing(model, table):
    X, reads = counted(table)
    for ask in ASKED.values():
        ask(model, X)
    assert not reads


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_the_predicted_column_is_ignored(table):
    model = GaussianMixture(3, random_state=0).fit(table)
    truth = model.predict_column(table, "b")
    others = table[["a", "c"]]
    for X in others, others.to_numpy(), table.assign(b=np.nan), table.assign(b="text"):
        pd.testing.assert_frame_equal(model.predict_column(X, "b"), truth)
    pd.testing.assert_frame_equal(model.predict_column(table, -2), truth)


def test_the_policy_for_missing_values_holds(table):
    X = table[:3].copy()
    X.loc[1, "a"] = np.nan
    model = GaussianMixture(3, random_state=0).fit(table)
    for ask in ASKED.values():
        with pytest.raises(ValueError, match="'a' has missing values"):
            ask(model.set_params(missing="raise"), X)
        skipped = ask(model.set_params(missing="skip"), X).isna()
        assert skipped.all(axis=1).tolist() == skipped.any(axis=1).tolist() == [False, True, False]


def test_bad_questions(model, table):
    for column in "z", 3, None, ["a"], True:
        with pytest.raises(ValueError, match=r"no feature of the model.*'a', 'b', 'c'"):
            model.predict_column(table, column)
    for quantiles in [0], [0.5, 1], 95, [-0.1], [np.nan], "median":
        with pytest.raises(ValueError, match="between 0 and 1"):
            model.predict_column(table, "a", quantiles)
    with pytest.raises(ValueError, match="missing the column"):
        model.predict_column(table[["a", "b"]], "a")
    for ask in ASKED.values():
        with pytest.raises(ValueError, match="not fitted"):
            ask(GaussianMixture(), table)
