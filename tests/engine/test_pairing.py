"""Labels and weights stay with their rows, or the call is refused with its cure."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask_ml.decomposition import PCA
from dask_ml.preprocessing import StandardScaler
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from daskgmm import GaussianMixture, GMMClassifier
from tests.helpers import assert_same_fit, chunked

N, FEATURES = 480, ["a", "b"]
RNG = np.random.default_rng(0)
Y = RNG.integers(3, size=N)
# Both the label and the weight can be read off the features, so a wrong pair shows.
TABLE = pd.DataFrame(RNG.normal(size=(N, 2)) + 20 * Y[:, None], columns=FEATURES).assign(
    y=Y, w=Y + 1.0, id=RNG.permutation(N), group=RNG.integers(12, size=N), spare=0.0
)
UNSORTED = TABLE.set_axis(RNG.permutation(N))
GROUPS = pd.DataFrame({"group": RNG.permutation(12)}, index=RNG.permutation(12))
JUDGE = GMMClassifier().fit(TABLE[FEATURES].to_numpy(), Y)

pytestmark = pytest.mark.filterwarnings("ignore:X has feature names")


def groups(n):
    return dd.from_pandas(GROUPS, npartitions=n)


REORDERINGS = {
    "merge": lambda rows: rows.merge(groups(3), on="group", broadcast=False),
    "broadcast merge": lambda rows: rows.merge(groups(2), on="group", broadcast=True),
    "merge from the right": lambda rows: groups(1).merge(rows, on="group"),
    "drop_duplicates": lambda rows: rows.drop_duplicates(subset=["id"]),
    "shuffle": lambda rows: rows.shuffle("group", ignore_index=True),
    "shuffle by tasks": lambda rows: rows.shuffle("group", shuffle_method="tasks"),
    "set_index": lambda rows: rows.assign(key=rows.group).set_index("key").reset_index(drop=True),
    "sort_values": lambda rows: rows.sort_values("group"),
    "groupby": lambda rows: rows.groupby("id").first().reset_index(),
    "sample": lambda rows: rows.sample(frac=1, random_state=0),
    "random_split": lambda rows: rows.random_split([0.8, 0.2], random_state=0, shuffle=True)[0],
}
HARMLESS = {
    "filter": lambda rows: rows[rows.id % 5 > 0],
    "assign": lambda rows: rows.assign(spare=rows.a - rows.a.mean()),
    "repartition": lambda rows: rows.repartition(npartitions=3),
    "lookup": lambda rows: rows.merge(GROUPS, on="group", how="left"),
}
STEPS = REORDERINGS | HARMLESS
# On Python 3.11, Dask itself can deadlock while it plans a sort for a LocalCluster.
WITHOUT_SORTS = [step for step in STEPS if step not in ("set_index", "sort_values")]
X_FORMS = {
    "frame": lambda rows: rows[FEATURES],
    "opaque frame": lambda rows: rows[FEATURES].map_partitions(pd.DataFrame.copy),
    "array": lambda rows: rows[FEATURES].to_dask_array(),
    "array with lengths": lambda rows: rows[FEATURES].to_dask_array(lengths=True),
    "numpy": lambda rows: rows[FEATURES].compute().to_numpy(),
}
VALUE_FORMS = {
    "series": lambda column: column,
    "series in two parts": lambda column: column.repartition(npartitions=2),
    "array": lambda column: column.to_dask_array(),
    "pandas": lambda column: column.compute(),
    "numpy": lambda column: column.compute().to_numpy(),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    dd.from_pandas(TABLE, npartitions=8).to_parquet(folder)
    return {"parquet": dd.read_parquet(folder), "pandas": dd.from_pandas(TABLE, npartitions=4)}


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


def check_chain(rows, steps, x_form, y_form, weight_form, reordered=False):
    """Whether the call was accepted. It fails unless the outcome is right or a refusal."""
    for step in steps:
        rows = STEPS[step](rows)
    X = X_FORMS[x_form](rows)
    if x_form == "numpy":  # between values in memory there is nothing to judge by
        y_form, weight_form = "series", "array"
    y = VALUE_FORMS[y_form](rows.y)
    first_class = VALUE_FORMS[weight_form](1.0 * (rows.y == 0))
    try:
        assert JUDGE.score(X, y) == 1
        assert GaussianMixture().fit(X, sample_weight=first_class).means_.max() < 1
    except ValueError as error:
        assert "persist()" in str(error) or "sort=False" in str(error)
        assert reordered or REORDERINGS.keys() & steps or "does not line up" in str(error)
        return False
    return True


@pytest.mark.parametrize(
    ("scheduler", "n", "choices"),
    [("threads", 40, list(STEPS)), ("cluster", 4, WITHOUT_SORTS)],
    indirect=["scheduler"],
)
def test_each_outcome_is_right_or_refused(sources, scheduler, n, choices):
    @settings(max_examples=n, phases=[Phase.generate])  # shrinking would take minutes
    @given(
        source=st.sampled_from(["parquet", "pandas"]),
        steps=st.lists(st.sampled_from(choices), min_size=1, max_size=3),
        x_form=st.sampled_from(["frame", "opaque frame", "array", "numpy"]),
        value_forms=st.tuples(*[st.sampled_from(list(VALUE_FORMS))] * 2),
    )
    def check(source, steps, x_form, value_forms):
        check_chain(sources[source], steps, x_form, *value_forms)

    check()


@pytest.mark.parametrize("step", REORDERINGS)
def test_a_frame_and_its_series_always_pair(sources, step):
    rows = REORDERINGS[step](sources["parquet"])
    assert JUDGE.score(X_FORMS["opaque frame"](rows), rows.y, sample_weight=rows.w) == 1
    assert JUDGE.score(rows[FEATURES], rows.y.repartition(npartitions=2)) == 1


@pytest.mark.parametrize("how", ["first", "mean"])
@pytest.mark.parametrize("x_form", ["frame", "array"])
def test_groups_from_parquet_are_right_or_refused(sources, how, x_form):
    rows = getattr(sources["parquet"].groupby("id"), how)()
    for y_form in "series", "array", "numpy":
        for some in rows, rows[rows.y.isin([0, 1])]:
            check_chain(some.reset_index(), [], x_form, y_form, "series", reordered=True)
    rows = rows.persist()
    assert_paired(X_FORMS[x_form](rows), rows.y.to_dask_array())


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
    rows = REORDERINGS[step](sources["parquet"])
    for y in rows.y, np.zeros(N, int):
        with pytest.raises(ValueError, match=r"y cannot be paired.*persist\(\).*column's name"):
            GMMClassifier().fit(rows[FEATURES].to_dask_array(), y)
    rows = rows.persist()
    assert_paired(rows[FEATURES].to_dask_array(), rows.y, rows.w.compute().to_numpy())


def test_slices_of_one_array_share_their_shuffle(sources, scheduler):
    values = REORDERINGS["merge"](sources["parquet"])[[*FEATURES, "y", "w"]].to_dask_array()
    assert_paired(values[:, :2], values[:, 2], values[:, 3])


@pytest.mark.parametrize("step", ["drop_duplicates", "shuffle by tasks", "random_split"])
def test_repeatable_steps_pair_on_the_same_partitions(sources, step):
    rows = REORDERINGS[step](sources["pandas"])
    assert_paired(rows[FEATURES].to_dask_array(), rows.y, rows.w.to_dask_array())


@pytest.mark.parametrize("form", VALUE_FORMS)
def test_nothing_is_refused_without_a_reordering(sources, form):
    rows = HARMLESS["lookup"](HARMLESS["filter"](sources["parquet"]))
    assert JUDGE.score(rows[FEATURES].to_dask_array(), VALUE_FORMS[form](rows.y)) == 1


def test_the_pca_pipeline_after_a_merge(sources):
    rows = REORDERINGS["merge"](sources["parquet"])
    to_array = FunctionTransformer(dd.DataFrame.to_dask_array)
    pipeline = make_pipeline(StandardScaler(), to_array, PCA(2, svd_solver="full"), GMMClassifier())
    with pytest.raises(ValueError, match="persist"):
        pipeline.fit(rows[FEATURES], rows.y)
    rows = rows.persist()
    assert pipeline.fit(rows[FEATURES], rows.y).score(rows[FEATURES], rows.y) == 1


@pytest.mark.parametrize("form", ["frame", "array", "array with lengths"])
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
    assert_paired(X_FORMS[form](dd.from_pandas(in_order, npartitions=3)), in_order.y.to_numpy())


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
