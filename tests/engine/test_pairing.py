"""Labels and weights stay with their rows, or the call is refused with its cure."""

import gc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import Elemwise
from dask_ml.decomposition import PCA
from dask_ml.model_selection import train_test_split
from dask_ml.preprocessing import StandardScaler
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks import chains
from benchmarks.chains import DRAWING, FEATURES, KEEPING, MOVING, STEPS, X_FORMS, Y_FORMS, N, Y
from daskgmm import GaussianMixture, GMMClassifier
from tests.helpers import assert_same_fit, chunked

# Both the label and the weight can be read off the features, so a wrong pair shows.
TABLE = chains.TABLE.assign(w=Y + 1.0)
UNSORTED = TABLE.set_axis(np.random.default_rng(1).permutation(N))
JUDGE = chains.judges(on_arrays=True)[1]
# On Python 3.11, Dask itself can deadlock while it plans a sort for a LocalCluster.
WITHOUT_SORTS = [step for step in STEPS if "index" not in step and "sort" not in step]

pytestmark = pytest.mark.filterwarnings("ignore:X has feature names")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return chains.open_sources(tmp_path_factory.mktemp("rows"))


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


def assert_paired(X, y, weights=None):
    assert JUDGE.score(X, y) == 1
    if weights is not None:
        mixture = GaussianMixture().fit(X, sample_weight=weights)
        rows = np.asarray(X.compute() if dask.is_dask_collection(X) else X)
        expected = np.average(rows, axis=0, weights=JUDGE.predict(rows) + 1)
        np.testing.assert_allclose(mixture.means_[0], expected)


@pytest.mark.parametrize(
    ("scheduler", "n", "choices"),
    [("threads", 12, list(STEPS)), ("cluster", 1, WITHOUT_SORTS)],
    indirect=["scheduler"],
)
def test_each_chain_is_right_or_refused(sources, scheduler, n, choices, tmp_path):
    @settings(max_examples=n, phases=[Phase.generate])  # shrinking would take minutes
    @given(
        source=st.sampled_from(list(sources)),
        steps=st.lists(st.sampled_from(choices), min_size=1, max_size=3, unique=True),
        x_form=st.sampled_from(list(X_FORMS)),
        y_form=st.sampled_from(list(Y_FORMS)),
    )
    def check(source, steps, x_form, y_form):
        outcome = chains.Chain(source, tuple(steps), x_form, y_form).outcome(sources, tmp_path)
        assert outcome != "refused" or not KEEPING.keys() >= set(steps)

    check()


@pytest.mark.parametrize("step", ["repartition by size", "split of a selection", "melt"])
def test_the_rows_are_those_that_dask_computes(sources, step, tmp_path):
    chain = chains.Chain("parquet", (step,), "wide frame", "series")
    assert chain.outcome(sources, tmp_path) == "right"


@pytest.mark.parametrize("step", KEEPING)
def test_everyday_steps_refuse_nothing(sources, step):
    rows = KEEPING[step](sources["parquet"])
    assert JUDGE.score(rows[FEATURES], rows.y) == 1
    assert JUDGE.score(rows[FEATURES].values, rows.y.values) == 1


@pytest.mark.parametrize("step", MOVING | DRAWING)
def test_a_frame_pairs_with_its_series_and_not_with_other_values(sources, step):
    rows = STEPS[step](sources["parquet"])
    assert JUDGE.score(X_FORMS["opaque frame"](rows), rows.y.repartition(npartitions=2)) == 1
    with pytest.raises(ValueError, match="persist"):
        JUDGE.score(rows[FEATURES].values, Y)


@pytest.mark.parametrize("source", ["parquet", "csv"])
@pytest.mark.parametrize("form", ["frame", "array"])
def test_train_test_split(sources, source, form):
    """On Parquet, Dask alone draws other rows for y than for X."""
    rows = sources[source]
    scaled = StandardScaler().fit_transform(rows[[*FEATURES, "id", "group"]])
    train, test, y_train, y_test = train_test_split(scaled, rows.y, shuffle=True, random_state=0)
    fitted, held_out = train.compute(), test.compute()
    if form == "array":
        train, test = train.values, test.values
    assert GMMClassifier(1, columns=[0, 1]).fit(train, y_train).score(test, y_test) == 1
    model = GaussianMixture(columns=[0, 2]).fit(train)
    np.testing.assert_allclose(model.means_[0], fitted[["a", "id"]].mean())
    np.testing.assert_allclose(model.score_samples(test).compute(), model.score_samples(held_out))


def reverse(part):
    return part.iloc[::-1].reset_index(drop=True)


class Reverse(Elemwise):
    """A step that a later Dask might add."""

    _parameters = ["frame"]  # noqa: RUF012
    operation = staticmethod(reverse)


def test_a_split_of_categorized_rows(sources):
    rows = KEEPING["categorize"](sources["parquet"])
    X, _, y, _ = train_test_split(rows[[*FEATURES, "shop"]], rows.y, shuffle=True, random_state=0)
    assert chains.judges(on_arrays=False)[1].score(X, y) == 1


def test_an_unknown_step_is_refused(sources):
    rows = new_collection(Reverse(sources["pandas"].expr))
    with pytest.raises(ValueError, match="persist"):
        JUDGE.score(rows[FEATURES], Y)
    assert JUDGE.score(rows[FEATURES], rows.y) == 1


def test_a_named_unique_index_pairs_two_frames(sources):
    def indexed(source, key):
        return sources[source].set_index(key, divisions=[0, 200, 12_000])

    assert JUDGE.score(indexed("parquet", "id")[FEATURES], indexed("csv", "id").y) == 1
    with pytest.raises(ValueError, match="persist"):
        JUDGE.score(indexed("parquet", "minute")[FEATURES], indexed("csv", "minute").y)


def test_a_reduction_beside_the_rows_refuses_nothing(sources):
    rows = sources["parquet"]
    means = rows.groupby("group").spare.mean()
    looked_up = rows.merge(means.to_frame("shift").reset_index(), on="group", how="left")
    for X in (
        rows[FEATURES] - rows.spare.mean(),
        rows[FEATURES].assign(a=rows.a + rows.group.map(means, meta=("group", float))),
        looked_up[FEATURES].assign(a=looked_up.a + looked_up["shift"]),
    ):
        assert_paired(X.to_dask_array(), Y)


@pytest.mark.parametrize("step", ["merge", "drop_duplicates", "shuffle"])
def test_an_array_is_refused_until_the_frame_is_persisted(sources, scheduler, step):
    rows = STEPS[step](sources["parquet"])
    for y in rows.y, np.zeros(N, int):
        with pytest.raises(ValueError, match=r"y cannot be paired.*persist\(\).*column's name"):
            GMMClassifier().fit(rows[FEATURES].to_dask_array(), y)
    rows = rows.persist()
    assert_paired(rows[FEATURES].to_dask_array(), rows.y, rows.y.compute().to_numpy() + 1)


def test_slices_of_one_array_share_their_shuffle(sources, scheduler):
    values = STEPS["merge"](sources["parquet"])[[*FEATURES, "y"]].to_dask_array()
    assert_paired(values[:, :2], values[:, 2], values[:, 2] + 1)


@pytest.mark.parametrize("step", ["sample", "random_split"])
def test_seeded_draws_pair_on_the_same_partitions(sources, step):
    rows = STEPS[step](sources["pandas"])
    assert_paired(rows[FEATURES].to_dask_array(), rows.y, rows.y.to_dask_array() + 1)


@pytest.mark.parametrize("form", Y_FORMS)
def test_nothing_is_refused_without_a_reordering(sources, form):
    rows = KEEPING["lookup"](KEEPING["filter"](sources["parquet"]))
    assert JUDGE.score(rows[FEATURES].to_dask_array(), Y_FORMS[form](rows.y)) == 1


def test_the_pca_pipeline_after_a_split(sources):
    rows = sources["parquet"]
    X, test, y, y_test = train_test_split(rows[FEATURES], rows.y, shuffle=True, random_state=0)
    to_array = FunctionTransformer(dd.DataFrame.to_dask_array)
    pipeline = make_pipeline(
        StandardScaler(), to_array, PCA(2, svd_solver="full"), GMMClassifier(1)
    )
    assert pipeline.fit(X, y).score(test, y_test) == 1


def test_the_pca_pipeline_after_a_merge(sources):
    rows = STEPS["merge"](sources["parquet"])
    to_array = FunctionTransformer(dd.DataFrame.to_dask_array)
    pipeline = make_pipeline(StandardScaler(), to_array, PCA(2, svd_solver="full"), GMMClassifier())
    with pytest.raises(ValueError, match="persist"):
        pipeline.fit(rows[FEATURES], rows.y)
    rows = rows.persist()
    assert pipeline.fit(rows[FEATURES], rows.y).score(rows[FEATURES], rows.y) == 1


@pytest.mark.parametrize("form", ["frame", "array"])
def test_from_pandas_sorts_by_index(form):
    rows = dd.from_pandas(UNSORTED, npartitions=3)
    X = X_FORMS[form](rows)
    assert len(rows) == N
    for y in Y, pd.Series(Y), chunked(Y, 160), dd.from_pandas(pd.Series(Y), npartitions=3):
        with pytest.raises(ValueError, match="sort=False"):
            JUDGE.score(X, y)
    assert_paired(X, rows.y, rows.w.to_dask_array())
    assert_paired(X_FORMS[form](dd.from_pandas(UNSORTED, npartitions=3, sort=False)), Y)
    in_order = UNSORTED.sort_index()
    assert_paired(X_FORMS[form](dd.from_pandas(in_order, npartitions=3)), in_order.y)
    assert_paired(X_FORMS[form](dd.from_pandas(TABLE, npartitions=3)), Y)


def test_a_sort_by_from_pandas_shows_once_the_frame_is_gone():
    X = dd.from_pandas(UNSORTED[FEATURES], npartitions=3).values
    gc.collect()
    with pytest.raises(ValueError, match="sort=False"):
        JUDGE.score(X, Y)
    assert_paired(X, UNSORTED.y)


def test_an_index_that_names_the_rows_pairs_them():
    rows = dd.from_pandas(UNSORTED, npartitions=3)
    assert_paired(rows[FEATURES], UNSORTED.y, rows.w.compute())
    assert_paired(rows[FEATURES].compute(), rows.y)
    with pytest.raises(ValueError, match="sort=False"):
        JUDGE.score(UNSORTED[FEATURES], rows.y)


@pytest.mark.parametrize("classes", [[1, 2, 3], [1.0, 2.0, 3.0], ["x", "y", "z"]])
@pytest.mark.parametrize(("x_rows", "y_rows"), [(0, 0), (0, 100), (100, 0), (100, 100), (100, 70)])
def test_masked_labels_are_missing(classes, x_rows, y_rows):
    X, hidden = TABLE[FEATURES].to_numpy(), np.arange(N) % 9 == 0
    labels = np.ma.array(np.array(classes)[np.where(hidden, 0, Y)], mask=hidden)
    data = chunked(X, x_rows) if x_rows else X
    y = da.from_array(labels, y_rows) if y_rows else labels
    with pytest.raises(ValueError, match="missing labels"):
        GMMClassifier().fit(data, y)
    model = GMMClassifier(missing="skip").fit(data, y)
    expected = GMMClassifier().fit(X[~hidden], labels.compressed())
    assert model.classes_.tolist() == classes
    assert model.classes_.dtype == expected.classes_.dtype
    assert_same_fit(model.gmms_[classes[0]], expected.gmms_[classes[0]])
    assert model.score(data, y) == 1


@pytest.mark.parametrize("wrap", [lambda values: values, lambda values: chunked(values, 70)])
def test_a_masked_weight_is_missing(wrap):
    X, weights = chunked(TABLE[FEATURES].to_numpy(), 100), np.ma.array(Y + 1, mask=False)
    assert_paired(X, Y, wrap(weights))
    weights[5] = np.ma.masked
    with pytest.raises(ValueError, match="missing or masked"):
        GaussianMixture().fit(X, sample_weight=wrap(weights))
