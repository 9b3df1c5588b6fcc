"""Text is a category by default, and another spelling of a level is the same level."""

import datetime

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import daskgmm
from daskgmm import GaussianMixture, GMMClassifier
from daskgmm._encoding.levels import Factorized
from daskgmm._encoding.text import why_not_a_category

N = 300
KIND = np.arange(N) % 2
X = np.random.default_rng(3).normal(2.0 * KIND)
TABLE = pd.DataFrame({"x": X, "plan": np.array(["Solo", "Team"])[KIND]})
CONTAINERS = {
    "pandas": lambda table: table,
    "objects": lambda table: table.astype({"plan": object}),
    "arrow types": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "dask": lambda table: dd.from_pandas(table, npartitions=3),
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "array": lambda table: table.to_numpy(),
    "dask array": lambda table: da.from_array(table.to_numpy(), (100, 2)),
    "xarray": lambda table: xr.Dataset(
        {"x": ("row", table.x.to_numpy()), "plan": ("row", table.plan.to_numpy(object))}
    ).chunk(row=100),
    "records": lambda table: table.to_dict("records"),
    "dict of columns": lambda table: table.to_dict("list"),
}


def fit(data, **options):
    return GaussianMixture(2, random_state=3, **options).fit(data)


@pytest.mark.parametrize("container", CONTAINERS)
def test_text_is_a_category(container):
    data = CONTAINERS[container](TABLE)
    model = fit(data)
    assert [levels.tolist() for levels in model.categories_.values()] == [["Solo", "Team"]]
    assert model.score(data) == pytest.approx(fit(TABLE, categorical_features="plan").score(TABLE))


@pytest.mark.parametrize(
    ("verdict", "texts"),
    [
        ("numbers", ["1,5", "2", "n/a", "?"]),
        ("numbers", ["$1,200.50", "-3 €", "12%", "1.234.567,8", "1e-3", "<0.1", "1 000"]),
        ("numbers", [f"{n}.5 kg" for n in range(40)]),
        ("dates", ["2024-03-01", "2024-03-01T10:00:00Z", "3/1/24", "01.03.2024", "2024-03"]),
        ("dates", ["1 Mar 2024", "March 1, 2024", "Mar-24", "Fri, 01 Mar 2024 10:00", "9:30"]),
        (None, ["0", "1", "2", "3+"]),
        (None, ["18-25", "26-35", "36-50"]),
        (None, ["36 months", "60 months"]),
        (None, ["Jan", "Feb", "March"]),
        (None, ["1.2.3", "1.10.0"]),
        (None, [f"{n}{letter}" for n in range(20) for letter in "ABC"]),
        (None, ["none", "unknown", ""]),
    ],
)
def test_what_text_reads_as(verdict, texts):
    levels = Factorized.of(pd.Series(texts * 5), "c").tally(None)
    problem = why_not_a_category("c", levels, is_declared=False)
    assert f"reads as {verdict}" in problem if verdict else problem is None
    assert why_not_a_category("c", levels, is_declared=True) is None


@pytest.mark.parametrize("container", ["pandas", "dask", "polars"])
@pytest.mark.parametrize("extra", [[], ["gap"], ["gap", "when", "since"]])
def test_one_error_lists_every_column(container, extra):
    table = TABLE.assign(
        price=[f"{x:.1f}".replace(".", ",") for x in X],
        customer=[f"c{i}" for i in range(N)],
        day=np.array(["2024-01-01", "2024-01-02"])[KIND],
        gap=np.where(KIND, X, np.nan),
        when=pd.Timestamp("2024"),
        since=pd.Timedelta(1, "D"),
    )
    wrong = ["price", "customer", "day", *extra]
    with pytest.raises((TypeError, ValueError)) as caught:
        fit(CONTAINERS[container](table[["x", "plan", *wrong]]))
    assert [name for name in table if f"Column {name!r}" in str(caught.value)] == wrong


def test_a_column_is_judged_by_all_its_partitions():
    codes = ["1", "2"] * 50 + ["A", "B", "C", "D"] * 50
    model = fit(dd.from_pandas(TABLE.assign(plan=codes), npartitions=3))
    assert model.categories_["plan"].tolist() == list("12ABCD")


DAYS = pd.to_datetime(["2020", "2021"], utc=True)
THIRDS = np.array([1 / 3, 0.1])


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (["Solo", "Team"], [" Solo", "Team\t "]),
        ([" Solo", "Team "], ["Solo", "Team"]),
        (["Solo", "Team"], ["SOLO ", "team"]),
        (pd.Categorical(["Solo", "Team"]), pd.Categorical(["solo", " TEAM"])),
        (DAYS, DAYS.tz_convert("Asia/Tokyo")),
        (THIRDS.astype("f4"), THIRDS),
        (THIRDS, THIRDS.astype("f4")),
        (THIRDS, THIRDS.astype("f2")),
        (THIRDS.astype("f2"), THIRDS),
        (THIRDS, pd.array(THIRDS, "Float32")),
    ],
)
def test_another_spelling_is_the_same_level(fitted, new):
    old, later = (TABLE.assign(plan=pd.Series(each).array[KIND]) for each in (fitted, new))
    model = fit(old, categorical_features="plan")
    assert (model.score_samples(later) == model.score_samples(old)).all()
    assert len(model.partial_fit(later).categories_["plan"]) == 2


def test_near_numbers_are_other_levels():
    table = TABLE.assign(plan=np.array([0.5, 2.0**24])[KIND])
    model = fit(table, categorical_features="plan")
    unseen = model.score_samples(table.assign(plan=7.0))
    assert (model.score_samples(table.assign(plan=table.plan + 1e-4 + KIND)) == unseen).all()


def test_spaces_make_no_level_in_a_fit():
    padded = TABLE.assign(plan=TABLE.plan.where(np.arange(N) % 3 > 0, " " + TABLE.plan))
    assert fit(padded).score(TABLE) == fit(TABLE).score(TABLE)


def test_fitted_levels_that_differ_by_case_stay_apart():
    table = TABLE.assign(plan=np.array(["us", "US"])[KIND])
    with pytest.warns(UserWarning, match=r"'plan'.*only by case: \['US', 'us'\]"):
        model = GMMClassifier().fit(table, KIND)
    assert model.score(table.assign(plan=table.plan + " "), KIND) == 1
    ambiguous, unseen = (model.predict_proba(table.assign(plan=text)) for text in ("Us", "new"))
    assert (ambiguous == unseen).all()


def test_times_of_day_can_be_saved(tmp_path):
    table = TABLE.assign(plan=np.array([datetime.time(9), datetime.time(17, 30)])[KIND])
    model = fit(table, categorical_features="plan")
    model.save(tmp_path / "model")
    assert daskgmm.load(tmp_path / "model").score(table) == model.score(table)


@pytest.mark.parametrize("container", ["polars", "arrow", "xarray"])
def test_the_only_feature_can_be_predicted(container):
    found = GaussianMixture().fit(TABLE[["x"]]).predict_column(CONTAINERS[container](TABLE), "x")
    np.testing.assert_allclose(np.asarray(found["x_mean"]), np.full(N, X.mean()), strict=True)


def test_a_dict_is_one_row():
    model = fit(TABLE, missing="marginalize")
    row = {"plan": "Team", "note": "ignored", "x": 1.5}
    expected = model.predict_proba(pd.DataFrame({"x": [1.5, np.nan], "plan": "Team"}))
    np.testing.assert_allclose(model.predict_proba(row), expected[:1])
    np.testing.assert_allclose(model.predict_proba(row | {"x": None}), expected[1:])
    np.testing.assert_allclose(model.predict_proba([row, {"plan": "Team"}]), expected)
    with pytest.raises(ValueError, match=r"missing the column.*'x'"):
        model.predict({"plan": "Team"})
