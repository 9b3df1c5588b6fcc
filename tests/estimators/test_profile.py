"""`profile`, against pandas' groupby and SciPy's rank test."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from scipy.stats import mannwhitneyu
from sklearn.exceptions import NotFittedError

from daskgmm import GaussianMixture, GaussianMixtureSearch
from tests.helpers import chunked, counted
from tests.tables import blobs, customers, punched

FITTED, LABELS = customers(600)
RNG = np.random.default_rng(1)
OTHERS = pd.DataFrame(
    {
        "visits": pd.array(RNG.poisson(1 + 3 * LABELS), "Int64"),
        "city": [f"city {n}" for n in RNG.binomial(12, 0.2 + 0.3 * LABELS)],
        "active": pd.array(RNG.random(600) < 0.1 + 0.4 * LABELS, "boolean"),
        "joined": pd.Timestamp("2020", tz="Asia/Tokyo")
        + pd.to_timedelta(RNG.integers(400, size=600) + 300 * LABELS, "D"),
        "wait": pd.to_timedelta(RNG.integers(100, size=600), "s"),
    }
)
TABLE = FITTED.join(punched(OTHERS))
LEVELLED = "plan", "region", "city", "active"


def fit(table=TABLE, **options):
    options = {"columns": list(FITTED), "log_features": ["spend"]} | options
    return GaussianMixture(3, random_state=0, **options).fit(table)


@pytest.fixture(scope="module")
def model():
    return fit()


def assert_describes(found, table, clusters, levelled=LEVELLED):
    assert list(found["column"].unique()) == list(table)
    assert set(found["cluster"]) == set(clusters)
    for (cluster, name), lines in found.groupby(["cluster", "column"]):
        own, whole, first = (
            table[name].groupby(clusters).get_group(cluster),
            table[name],
            lines.iloc[0],
        )
        assert first["rows"] == len(own)
        assert first["weight"] == pytest.approx(len(own) / len(whole))
        assert first["missing"] == pytest.approx(own.isna().mean())
        if name in levelled:
            assert_levels(lines.set_index("level"), own, whole)
            continue
        assert len(lines) == 1
        assert [first["median"], first["overall_median"]] == [own.median(), whole.median()]
        for mean, values in (first["mean"], own), (first["overall_mean"], whole):
            assert abs(mean - values.mean()) < (whole.max() - whole.min()) / 1e7
        ranks = whole.rank().astype(float)
        x, y = ranks[own.index].dropna(), ranks.dropna()
        assert first["standout"] == pytest.approx(2 * mannwhitneyu(x, y)[0] / len(x) / len(y) - 1)


def assert_levels(lines, own, whole):
    overall = whole.value_counts(normalize=True).astype(float)
    shares = own.value_counts(normalize=True).reindex(overall.index, fill_value=0).astype(float)
    for name, truth in (
        ("share", shares),
        ("overall_share", overall),
        ("standout", shares - overall),
    ):
        assert lines[name].to_dict() == pytest.approx({i: truth.loc[i] for i in lines.index})
    commonest = shares[shares > 0].nlargest(5)
    np.testing.assert_allclose(lines["share"].iloc[: len(commonest)], commonest)
    assert lines["standout"].min() == pytest.approx((shares - overall).min())
    assert len(lines) <= 6


def assert_same(one, other):
    """Sums in another order may move a mean time by a microsecond."""
    means = ["mean", "overall_mean"]
    pd.testing.assert_frame_equal(one.drop(columns=means), other.drop(columns=means))


def test_every_type_agrees_with_groupby(model):
    assert_describes(model.profile(TABLE), TABLE, model.predict(TABLE))


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda table: dd.from_pandas(table, 7),
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: table.astype(object),
    ],
    ids=["polars", "arrow", "dask", "arrow types", "objects"],
)
def test_other_tables_give_the_same(model, convert):
    assert_same(model.profile(convert(TABLE)), model.profile(TABLE))


@pytest.mark.parametrize("lazy", [False, True])
def test_arrays_of_numbers_and_of_objects(lazy):
    X = TABLE[["age", "score", "region", "city"]].set_axis(["x0", "x1", "x2", "x3"], axis=1)
    for table in X.iloc[:, :3].astype(float), X:
        array = table.to_numpy()
        model = GaussianMixture(3, columns=[2, 0], categorical_features=[2], random_state=0)
        found = model.fit(array).profile(chunked(array, 250) if lazy else array)
        assert_describes(found, table, model.predict(array), ["x2", "x3"])
    assert set(model.profile(array, [1])["column"]) == {"x1"}


@pytest.mark.parametrize("chunks", [None, 7])
def test_a_dataset_is_described_by_its_cells(chunks):
    table = TABLE[["age", "score"]].assign(
        land=LABELS == 0, day=TABLE["joined"].dt.tz_localize(None)
    )
    cells = {name: (("y", "x"), table[name].to_numpy().reshape(20, 30)) for name in table}
    grid = xr.Dataset(cells | {"bounds": (("y", "x", "side"), np.zeros((20, 30, 2)))})
    model = GaussianMixture(3, columns=["age", "score"], random_state=0).fit(table)
    grid = grid.chunk(y=chunks) if chunks else grid
    assert_same(model.profile(grid), model.profile(table))
    stacked = grid[["age", "score"]].to_dataarray().transpose(..., "variable")
    assert_same(model.profile(stacked), model.profile(table, ["age", "score"]))


@pytest.mark.parametrize("missing", ["skip", "marginalize"])
def test_holes_in_the_features(missing):
    table = punched(FITTED, 0.05).join(OTHERS)
    model = fit(table, missing=missing)
    clusters = model.transform(table)["cluster"].dropna()
    assert (len(clusters) < len(table)) == (missing == "skip")
    assert_describes(model.profile(dd.from_pandas(table, 3)), table.loc[clusters.index], clusters)
    with pytest.raises(ValueError, match="missing values"):
        model.set_params(missing="raise").profile(table)


def test_weights_count_as_repeated_rows(model):
    counts = np.random.default_rng(0).integers(4, size=len(TABLE))
    table = TABLE.assign(count=counts, age=TABLE["age"].where(counts > 0))
    repeated = TABLE.loc[TABLE.index.repeat(counts)].reset_index(drop=True)
    found = model.profile(dd.from_pandas(table, 3), sample_weight="count")
    assert_describes(found, repeated, model.predict(repeated))
    assert_same(model.profile(TABLE, sample_weight=counts), found)


def test_noise_comes_last_in_a_search():
    table = pd.concat(
        [blobs(400)[0], pd.DataFrame(RNG.uniform(-30, 30, (60, 2)), columns=["a", "b"])]
    )
    table = table.reset_index(drop=True)
    search = GaussianMixtureSearch(3, covariance_type="full", noise=True, random_state=0).fit(table)
    found = search.profile(table)
    assert list(found["cluster"].unique()) == [0, 1, 2, -1]
    assert_describes(found, table, search.predict(table))


def test_one_scan_reads_only_the_columns_it_needs(model):
    lazy, reads = counted(TABLE)
    assert list(model.profile(lazy, ["city", "age"])["column"].unique()) == ["city", "age"]
    assert sorted(reads) == [(part, [*FITTED, "city"]) for part in range(6)]


def test_many_values_are_summarised_alike_on_every_scheduler(client):
    table, labels = blobs(60_000)
    table["spend"] = np.random.default_rng(0).lognormal(labels, 2)
    table["id"] = [f"id {n}" for n in range(len(table))]
    model = GaussianMixture(3, columns=["a", "b"], random_state=0).fit(table[:500])
    lazy = dd.from_pandas(table, 3)
    found = model.profile(lazy, ["spend", "id"])
    for scheduler in "sync", "threads":
        with dask.config.set(scheduler=scheduler):
            again = model.profile(lazy, ["spend", "id"])
        pd.testing.assert_frame_equal(again, found, check_exact=True)
    assert len(found) == 6
    assert found.loc[found["column"] == "id", ["level", "standout"]].isna().all(axis=None)
    medians = found[found["column"] == "spend"].set_index("cluster")["median"]
    for cluster, own in table["spend"].groupby(model.predict(table)):
        assert (own < medians[cluster]).mean() == pytest.approx(0.5, abs=0.001)


def test_many_weighted_values_keep_their_median_and_standout():
    table, labels = blobs(30_000)
    rng = np.random.default_rng(0)
    spend, weights = rng.lognormal(labels, 2), rng.integers(1, 4, len(table))
    model = GaussianMixture(3, columns=["a", "b"], random_state=0).fit(table[:500])
    found = model.profile(table.assign(spend=spend), ["spend"], weights).set_index("cluster")
    everyone = spend.repeat(weights)
    for cluster, own in pd.Series(everyone).groupby(np.repeat(model.predict(table), weights)):
        delta = 2 * mannwhitneyu(own, everyone)[0] / len(own) / len(everyone) - 1
        assert found.loc[cluster, "standout"] == pytest.approx(delta, abs=0.002)
        assert (own < found.loc[cluster, "median"]).mean() == pytest.approx(0.5, abs=0.002)


def test_awkward_columns(model):
    first = model.predict(TABLE) == 0
    table = FITTED.assign(
        empty=None,
        partly=FITTED["age"].mask(first),
        endless=np.where(first, np.inf, 1.0),
        tags=[[n % 2] for n in range(600)],
        wave=1j,
        ages=np.timedelta64(10**11, "s"),
        mixed=[1, "one"] * 300,
        day=TABLE["joined"].dt.date,
    )
    found = model.profile(table).query("cluster == 0").set_index("column")
    assert found.loc[["empty", "partly"], "missing"].tolist() == [1, 1]
    assert found.loc["partly", "overall_median"] == table["partly"].median()
    assert found.loc["endless", "median"] == np.inf
    assert found.loc["endless", "standout"] == pytest.approx(1 - first.mean())
    assert set(found.loc["tags", "level"]) == {"[0]", "[1]"}
    assert found.loc["wave", "level"] == "1j"
    assert found.loc["ages", "median"].total_seconds() == 1e11
    assert set(found.loc["mixed", "level"]) == {1, "one"}
    assert found.loc["day", "median"] == pd.to_datetime(table["day"])[first].median()


def test_empty_partitions_and_a_repeated_index(model):
    lazy, young = dd.from_pandas(TABLE.sort_values("age"), 4, sort=False), TABLE[TABLE["age"] < 30]
    found = model.profile(young.set_axis([0] * len(young)))
    assert_same(model.profile(lazy[lazy["age"] < 30]), found)
    assert found["rows"].iloc[0] == len(young)


def test_bad_calls_say_what_to_do(model):
    with pytest.raises(NotFittedError):
        GaussianMixture().profile(TABLE)
    with pytest.raises(ValueError, match=r"missing the column.*'town'"):
        model.profile(TABLE, ["town"])
    with pytest.raises(ValueError, match="no rows"):
        model.profile(TABLE[:0])
    with dask.config.set({"dataframe.convert-string": False}):
        lazy = dd.from_pandas(FITTED.assign(code=[1] * 300 + ["one"] * 300), 2)
        with pytest.raises(ValueError, match="'code' mixes numbers"):
            model.profile(lazy)
