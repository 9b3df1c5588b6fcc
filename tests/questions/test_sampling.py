"""Synthetic rows and drawn missing values."""

import dask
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

import daskgmm
from daskgmm import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, GMMClassifier
from daskgmm._encoding.encoding import Encoding
from daskgmm._summaries.decimal_grids import find_grids, on_grid
from tests.helpers import TYPES, frame, write_parts
from tests.mixture_truth import by_hand, given_cells

KINDS = [*TYPES, "factor"]


@pytest.fixture(scope="module")
def typed():
    rng, n = np.random.default_rng(0), 1500
    size = rng.normal(size=n)
    return pd.DataFrame(
        {
            "real": size,
            "single": rng.normal(size=n).astype(np.float32),
            "count": rng.poisson(1, n).astype(np.uint8),
            "age": pd.array(np.rint(40 + 9 * size), "Int32"),
            "flag": rng.random(n) < 0.3,
            "thousands": np.rint(rng.normal(50, 9, n)) * 1000 + 500,
            "price": rng.normal(900, 100, n).round(2),
            "arrow": pd.array(rng.integers(50, size=n) * 5, "int64[pyarrow]"),
        }
    )


def assert_follows(draws, weights, means, covariances):
    """Along random directions, which see the joint distribution and not just its margins."""
    scales = np.sqrt(covariances[0].diagonal())
    for direction in np.random.default_rng(0).normal(size=(4, len(scales))) / scales:
        centres, sds = means @ direction, np.sqrt(covariances @ direction @ direction)
        ranks = stats.norm.cdf((draws @ direction)[:, None], centres, sds) @ weights
        assert stats.kstest(ranks, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_draws_follow_the_conditional_distribution(kind):
    model, covariances = by_hand(kind, 3, 5, seed=2)
    row, missing = model.means_[0] * 1.5, [0, 2, 4]
    row[missing] = np.nan
    truth = given_cells(model, covariances, row)
    rows, labels = model.sample(20_000, given={1: row[1], "x3": row[3]}, random_state=0)
    assert (rows[:, [1, 3]] == row[[1, 3]]).all()
    assert_follows(rows[:, missing], *truth)
    np.testing.assert_allclose(np.bincount(labels, minlength=3) / 20_000, truth[0], atol=0.012)
    X = np.tile(row, (40_000, 1))
    X[1::2] = model.means_[1] * [np.nan, np.nan, 1, np.nan, 1]
    filled = model.impute(X, draw=True, random_state=0)
    assert (filled == X)[~np.isnan(X)].all()
    assert_follows(filled[::2][:, missing], *truth)
    assert_follows(filled[1::2][:, [0, 1, 3]], *given_cells(model, covariances, X[1]))


def test_noise_takes_its_share_of_what_is_given():
    model = GaussianMixture(1, covariance_type="diag")
    model.weights_, model.means_, model.covariances_ = [0.9], np.zeros((1, 2)), np.ones((1, 2))
    model.noise_weight_, model.noise_box_ = 0.1, np.array([[-10.0, 20], [10, 60]])
    rows, labels = model.sample(20_000, given={0: 3.0}, random_state=0)
    share = 0.1 / 20 / (0.1 / 20 + 0.9 * stats.norm.pdf(3))
    assert (labels == -1).mean() == pytest.approx(share, abs=0.01)
    assert stats.kstest(rows[labels == -1, 1], stats.uniform(20, 40).cdf).pvalue > 1e-3
    filled = model.impute(np.tile([3, np.nan], (20_000, 1)), draw=True, random_state=0)
    assert (filled[:, 1] >= 20).mean() == pytest.approx(share, abs=0.01)


def test_random_state_seeds_one_call():
    model = GaussianMixture(3, random_state=0).fit(frame()[0])
    first, seeded = model.sample(9)[0], model.sample(9, random_state=1)[0]
    assert (model.sample(9)[0] == first).all()
    assert (model.sample(9, random_state=1)[0] == seeded).all()
    assert not np.isin(seeded, [first, model.sample(9, random_state=2)[0]]).any()


@pytest.mark.parametrize(
    "estimator",
    [
        GaussianMixture(2),
        BayesianGaussianMixture(n_components=2),
        GaussianMixtureSearch([1], covariance_type="full"),
    ],
    ids=["mixture", "bayesian", "search"],
)
def test_frames_are_like_the_fitted_one(typed, estimator, tmp_path):
    estimator.set_params(random_state=0).fit(dd.from_pandas(typed, 3)).save(tmp_path / "model")
    rows, labels = estimator.sample(4000, as_frame=True)
    assert rows.dtypes.equals(typed.dtypes)
    assert labels.name == "cluster"
    assert rows["count"].max() < 20  # no negative draw has wrapped around
    assert (rows["thousands"] % 1000 == 500).all()
    assert (rows["arrow"].to_numpy() % 5 == 0).all()
    assert rows["price"].equals(rows["price"].round(2))
    assert rows["real"].nunique() == 4000
    gaps = (rows.astype(float).mean() - typed.astype(float).mean()) / typed.astype(float).std()
    assert gaps.abs().max() < 0.15
    opened = daskgmm.load(tmp_path / "model")
    for model in opened, getattr(opened, "best_estimator_", opened):
        pd.testing.assert_frame_equal(model.sample(4000, as_frame=True)[0], rows)


def test_lazy_frames(typed, client):
    model = GaussianMixture(2, random_state=0).fit(typed)
    rows, labels = model.sample(1001, 300, given={"age": 71, "price": 1.005}, as_frame=True)
    assert rows.divisions == (0, 300, 600, 900, 1000)
    assert rows.dtypes.equals(typed.dtypes)
    found = rows.assign(cluster=labels).compute()
    assert found.index.tolist() == list(range(1001))
    assert found["real"].is_unique
    assert (found["age"] == 71).all()
    assert (found["price"] == 1.005).all()
    assert found["real"].mean() > 3
    pd.testing.assert_frame_equal(rows.compute(scheduler="sync"), found.drop(columns="cluster"))
    assert (labels.compute() == model.sample(1001, 300, given={3: 71, 6: 1.005})[1].compute()).all()


def test_models_that_know_no_types_give_floats():
    rows = by_hand("full", 2, 2, seed=0)[0].sample(3, as_frame=True)[0]
    assert rows.dtypes.to_dict() == {"x0": float, "x1": float}


@given(
    step=st.sampled_from([1, 5, 25, 1000]),
    decimals=st.integers(0, 4),
    origin=st.integers(-(10**5), 10**5),
    single=st.booleans(),
)
def test_a_grid_is_found_and_gives_the_floats_that_decimals_name(step, decimals, origin, single):
    rng = np.random.default_rng(0)
    exact = (origin + step * rng.integers(99, size=200)) / 10**decimals
    values = np.column_stack([exact, rng.normal(size=200) * 1e-9, rng.normal(size=200) * 1e30])
    values = values.astype(np.float32 if single else float)
    values[0] = np.nan
    grids = find_grids([values], [values.dtype] * 3, Encoding((0, 1, 2)))
    shaken = exact + rng.uniform(-0.49, 0.49, 200) * step / 10**decimals
    assert (on_grid(shaken, grids[:, 0]) == exact).all()
    assert not grids[2, 1:].any()


@pytest.mark.parametrize("chunks", [None, 7000])
def test_the_classifier_samples_by_bayes_rule(chunks, tmp_path):
    X, codes = frame(sizes=(300, 900), centres=((0, 0), (2, 5)))
    X["kind"] = pd.Categorical.from_codes(codes, ["rare", "usual"])
    GMMClassifier(1, calibrate=False, random_state=0).fit(X, "kind").save(tmp_path / "model")
    model = daskgmm.load(tmp_path / "model").set_params(missing="marginalize")
    rows, kinds = dask.compute(*model.sample(20_000, chunks, as_frame=True))
    assert (kinds.name, kinds.dtype) == ("kind", X["kind"].dtype)
    assert (kinds == "rare").mean() == pytest.approx(0.25, abs=0.01)
    assert (model.predict(rows) == kinds).mean() > 0.99
    rows, kinds = dask.compute(*model.sample(20_000, chunks, given={"a": 0.5}))
    share = model.predict_proba(pd.DataFrame({"a": [0.5], "b": np.nan}))[0, 0]
    assert (kinds == "rare").mean() == pytest.approx(share, abs=0.01)
    for name in "kind", "class":
        rows, kinds = dask.compute(*model.sample(2000, chunks, given={name: "rare", "a": 2}))
        assert set(kinds) == {"rare"}
        assert abs(rows[:, 1].mean()) < 0.5
    with pytest.raises(ValueError, match=r"'odd'.*\['rare', 'usual'\]"):
        model.sample(given={"kind": "odd"})
    with pytest.raises(ValueError, match=r"'sort'.*no feature.*'kind'"):
        model.sample(given={"sort": "rare"})


def test_drawn_missing_values_repeat_anywhere_and_differ_between_equal_blocks(client, tmp_path):
    model = GaussianMixture(3, random_state=0).fit(frame()[0])
    same = pd.DataFrame({"a": np.full(60, 4.0), "b": np.nan})
    grid = xr.Dataset({name: (("y", "x"), same[name].to_numpy().reshape(6, 10)) for name in same})
    cube = grid.to_dataarray().transpose(..., "variable")
    files = write_parts(same, tmp_path / "narrow")
    wide = write_parts(same.assign(**dict.fromkeys("cdefgh", 0.5)), tmp_path / "wide")
    with pytest.warns(UserWarning, match="feature names"):
        array = model.impute(da.from_array(same.to_numpy(), 10), draw=True, random_state=1)[:, 1]
    drawn = model.impute(files, draw=True, random_state=1)
    for lazy in (
        array,
        drawn["b"],
        model.impute(wide[["a", "b"]], draw=True, random_state=1)["b"],  # Dask merges its files
        model.impute(grid.chunk(y=2, x=5), draw=True, random_state=1)["b"],
        model.impute(cube.chunk(y=2, x=5), draw=True, random_state=1)[..., 1],
    ):
        found = np.asarray(lazy.compute())
        assert len(np.unique(found)) == 60
        for scheduler in "sync", "threads":
            assert (np.asarray(lazy.compute(scheduler=scheduler)) == found).all()
    whole = drawn["b"].compute().to_numpy()
    assert (drawn.partitions[[4, 2]]["b"].compute() == whole[np.r_[40:50, 20:30]]).all()
    assert (drawn.head(3)["b"] == whole[:3]).all()
    assert (files.assign(c=drawn["b"]).compute()["c"] == whole).all()
    assert (model.impute(files, draw=True, random_state=1)["b"].compute() == whole).all()
    assert (model.impute(files, draw=True, random_state=2)["b"].compute() != whole).all()
    assert model.impute(pl.from_pandas(same), draw=True)["b"].n_unique() == 60


def test_bad_requests(typed):
    model = GaussianMixture(random_state=0).fit(typed)
    with pytest.raises(ValueError, match="given names 'agee', which is no feature"):
        model.sample(given={"agee": 3})
    for value in "old", None, np.nan, np.inf, [1, 2]:
        with pytest.raises(ValueError, match="'age', which needs one finite number"):
            model.sample(given={"age": value})
    for wrong in {"age": 40.5}, {"count": -1}, {"flag": 2}:
        with pytest.raises(ValueError, match="cannot hold"):
            model.sample(5, 2, given=wrong, as_frame=True)
    with pytest.raises(TypeError, match="dict from column to value"):
        model.sample(given="age")
    with pytest.raises(ValueError, match="not fitted"):
        GMMClassifier().sample()


@pytest.fixture(scope="module")
def flagged():
    rng, n = np.random.default_rng(0), 5000
    x = rng.normal(size=n) + 7 * (np.arange(n) % 2)
    flags = {
        "fraud": rng.random(n) < 0.01,
        "member": (rng.random(n) < np.where(x > 3.5, 0.6, 0.1)).astype(int),
        "rate": np.where(rng.random(n) < 0.1, np.e, -0.4),
        "claims": rng.poisson(0.1, n),
    }
    return pd.DataFrame({"x": x} | flags)


def assert_same_flags(drawn, real):
    for name in real.columns[1:]:
        assert set(drawn[name].astype(float).round(9)) <= set(real[name].astype(float).round(9))
        assert abs(drawn[name].mean() - real[name].mean()) < 0.05 * real[name].std()


@pytest.mark.parametrize("covariance_type", ["full", "diag", "factor"])
def test_flags_are_drawn_on_their_levels_and_as_often(flagged, covariance_type, tmp_path):
    model = GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(flagged)
    model.save(tmp_path / "model")
    rows, _ = daskgmm.load(tmp_path / "model").sample(50_000, as_frame=True)
    assert_same_flags(rows, flagged)
    assert_same_flags(rows[rows.x > 3.5], flagged[flagged.x > 3.5])
    rows, _ = model.sample(20_000, given={"x": 7.0, "rate": np.e}, as_frame=True)
    assert (rows.rate == np.e).all()
    assert abs(rows.member.mean() - 0.6) < 0.05


def test_flags_of_classes_and_in_missing_values(flagged):
    classifier = GMMClassifier(random_state=0).fit(flagged, flagged.x > 3.5)
    assert_same_flags(classifier.sample(50_000, as_frame=True)[0], flagged)
    missing = pd.concat([flagged[["x"]]] * 10).reindex(columns=flagged.columns)
    model = GaussianMixture(2, random_state=0).fit(flagged)
    assert_same_flags(model.impute(missing, draw=True), flagged)


def test_flags_that_other_columns_imply(flagged):
    table = flagged[["x", "fraud"]].assign(
        honest=~flagged.fraud, total=flagged.x + 5 * flagged.fraud
    )
    rows, _ = GaussianMixture(random_state=0).fit(table).sample(50_000, as_frame=True)
    assert abs(rows.fraud.mean() - table.fraud.mean()) < 0.002
    assert (rows.fraud == rows.honest).mean() < 0.002


@pytest.mark.filterwarnings("ignore::UserWarning")  # of the fill value
def test_what_only_resembles_a_flag_is_none(flagged):
    filled = flagged[["x"]].mask(flagged.member == 1, 1e20)
    drawn = GaussianMixture(2, random_state=0).fit(filled).sample(5000, as_frame=True)[0].x
    assert abs(drawn[drawn < 100].std() - filled.x[filled.x < 100].std()) < 0.2
    stream = GaussianMixture(random_state=0).partial_fit(flagged[["fraud", "member"]][:500])
    stream.partial_fit(flagged[["fraud"]].assign(member=np.arange(len(flagged)) % 4))
    rows, _ = stream.sample(20_000, as_frame=True)
    assert rows.member.max() > 1
    assert rows.fraud.mean() < 0.02


def test_synthetic_frames_stay_in_the_fitted_range_without_a_pile_at_its_ends():
    rng = np.random.default_rng(41)
    table = pd.DataFrame({"month": rng.integers(1, 13, 3000), "share": rng.beta(2, 5, 3000)})
    table["spend"] = rng.lognormal(size=3000).clip(0.2, None) + rng.random(3000)
    model = GaussianMixture(2, log_features=["spend"], random_state=41).fit(table)
    rows = model.sample(30_000, as_frame=True)[0]
    assert ((table.min() <= rows) & (rows <= table.max())).all(axis=None)
    assert rows.month.value_counts(normalize=True).between(0.04, 0.125).all()
    assert rows.share.is_unique and rows.spend.is_unique


def test_the_range_follows_a_stream_and_gives_way_to_a_value_outside_it():
    rng = np.random.default_rng(42)
    x = rng.normal(size=1000)
    table = pd.DataFrame({"x": x, "y": rng.normal(x, 0.1)})
    model = GaussianMixture(random_state=42).fit(table)
    assert model.sample(50, given={"x": 20}, as_frame=True)[0].y.min() > 18
    assert model.partial_fit(table + 10).sample(500, as_frame=True)[0].y.max() > 10
