"""What comes back: the container, laziness, the index and the partitions."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from daskgmm import GaussianMixture, GMMClassifier, GMMFeatureSplitter, GMMOutlierDetector
from tests.helpers import chunked, counted, frame, write_parts

TABLE, LABELS = frame()
NAMES = ["cluster", "cluster_proba_0", "cluster_proba_1", "cluster_proba_2", "log_density"]
METHODS = ("predict", "predict_proba", "score_samples", "transform")


@pytest.fixture(scope="module")
def model():
    return GaussianMixture(3, random_state=0).fit(TABLE)


@pytest.mark.parametrize("method", METHODS)
def test_frames_stay_lazy_and_read_only_the_features(model, method):
    table = TABLE.assign(note="x").set_axis(np.arange(len(TABLE)) % 11)
    lazy, reads = counted(table)
    result = getattr(model, method)(lazy)
    assert not reads
    assert isinstance(result, dd.Series | dd.DataFrame)
    computed = result.compute()
    assert sorted(reads) == [(part, ["a", "b"]) for part in range(6)]
    assert computed.index.equals(table.index)
    assert_allclose(computed, getattr(model, method)(TABLE))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_arrays_keep_their_chunks(model, method):
    lazy = da.from_array(TABLE.to_numpy(), chunks=((0, 1000, 1400), 1))
    result, expected = getattr(model, method)(lazy), getattr(model, method)(TABLE.to_numpy())
    assert (result.chunks[0], result.shape) == (lazy.chunks[0], expected.shape)
    assert result.dtype == expected.dtype == result.compute().dtype
    assert (result.compute() == expected).all()


def test_results_line_up_with_fused_parquet_files(model, tmp_path):
    trips = write_parts(TABLE.assign(c=1.0, d=2.0, e=3.0, f=4.0), tmp_path, 16)
    labels = model.predict(trips)
    assert labels.compute().index.equals(trips.compute().index)
    assert (labels.persist().compute().to_numpy() == model.predict(TABLE)).all()
    assigned = trips[["c"]].assign(cluster=labels).compute()
    assert (assigned.cluster.to_numpy() == model.predict(TABLE)).all()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_append_and_prefix(model):
    appended = model.transform(TABLE, append=True)
    assert list(appended) == ["a", "b", *NAMES] == ["a", "b", *model.get_feature_names_out()]
    assert_allclose(model.transform(TABLE.to_numpy(), append=True), appended)
    with pytest.raises(ValueError, match="prefix"):
        model.transform(appended, append=True)
    other = GaussianMixture(prefix="one_").fit(TABLE)
    assert "one_cluster" in other.transform(appended, append=True)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_skipped_row_keeps_its_place():
    incomplete = TABLE.copy()
    incomplete.iloc[3, 0] = np.nan
    model = GaussianMixture(3, missing="skip", random_state=0).fit(incomplete)
    lazy = model.transform(dd.from_pandas(incomplete, npartitions=3))
    assert (lazy.dtypes == lazy.compute().dtypes).all()
    assert all(value is pd.NA for value in lazy.compute().iloc[3])
    assert lazy.compute().isna().sum().tolist() == [1] * 5
    assert model.predict(incomplete)[3] == -1
    assert np.isnan(model.predict_proba(incomplete)[3]).all()
    assert np.isnan(model.transform(incomplete.to_numpy())[3]).all()


def test_set_output_stays_lazy():
    model = GaussianMixture(3, random_state=0).set_output(transform="pandas").fit(TABLE.to_numpy())
    lazy = model.transform(chunked(TABLE.to_numpy()))
    assert isinstance(lazy, dd.DataFrame)
    assert_frame_equal(lazy.compute(), model.transform(TABLE.to_numpy()))


def test_many_rows_in_memory_keep_their_order(model):
    many = pd.concat([TABLE] * 100)
    assert_frame_equal(model.transform(many), pd.concat([model.transform(TABLE)] * 100))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("lazy", [False, True])
def test_a_skipped_row_keeps_its_place_among_many(method, lazy):
    model = GaussianMixture(3, missing="skip", random_state=0).fit(TABLE)
    incomplete = TABLE.copy()
    incomplete.iloc[3, 0] = np.nan
    tables = [TABLE] * 70 + [incomplete] + [TABLE] * 30  # most pieces have no hole
    many = pd.concat(tables, ignore_index=True)

    def results(table):
        found = getattr(model, method)(dd.from_pandas(table, 1) if lazy else table)
        return pd.DataFrame(found.compute() if lazy else found)

    whole, without = results(TABLE), results(incomplete)
    expected = [without if table is incomplete else whole for table in tables]
    assert_frame_equal(results(many), pd.concat(expected, ignore_index=True))


def test_chained_transforms_read_once_and_keep_rows_together(model, tmp_path):
    table = TABLE.assign(kind=LABELS, row=np.arange(len(TABLE)))
    options = {"columns": ["a", "b"], "random_state": 0}
    steps = [
        model,
        GMMClassifier(**options).fit(table, "kind"),
        GMMOutlierDetector(**options).fit(table),
        GMMFeatureSplitter(**options).fit(table),
    ]

    def chain(data):
        for step in steps:
            data = step.transform(data, append=True)
        return data

    chain(write_parts(table, tmp_path / "in")).to_parquet(tmp_path / "out")
    written = pd.read_parquet(tmp_path / "out").sort_values("row", ignore_index=True)
    assert_frame_equal(written, chain(table))
    lazy, reads = counted(table)
    chain(lazy).compute()
    assert len(reads) == 6


@pytest.mark.parametrize(
    "step",
    [
        lambda rows: rows.categorize(["e"]),
        lambda rows: rows.repartition(partition_size="30kB"),
        lambda rows: rows.set_index("d"),
        lambda rows: rows.shuffle("d", ignore_index=True),
    ],
)
def test_results_combine_with_a_selection_after_other_steps(model, tmp_path, step):
    trips = step(write_parts(TABLE.assign(c=model.predict(TABLE), d=TABLE.a // 1, e="x"), tmp_path))
    both = trips[["c"]].assign(cluster=model.predict(trips)).compute()
    assert (both.c == both.cluster).sum() == len(TABLE)
    assert (model.predict(trips) == trips.c).sum().compute() == len(TABLE)


def test_results_combine_with_the_frames_own_columns(model, tmp_path):
    trips = write_parts(TABLE.assign(c=np.arange(len(TABLE)), d=2.0, e=3.0), tmp_path)
    labels = model.predict(TABLE)
    assert trips[model.predict(trips) == 1].c.sum().compute() == np.flatnonzero(labels == 1).sum()
    assert_allclose((model.score_samples(trips) * trips.d).mean().compute(), 2 * model.score(TABLE))
    sizes = trips.d.groupby(model.predict(trips)).count().compute().sort_index()
    assert sizes.tolist() == np.bincount(labels).tolist()
