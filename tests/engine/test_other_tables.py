"""Polars and Arrow tables give what pandas gives, and come back as what they were."""

import warnings
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from sklearn.base import clone

from daskgmm import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    GMMClassifier,
    GMMFeatureSplitter,
    GMMOutlierDetector,
)
from tests.helpers import assert_same_fit, chunked, frame

TABLE, LABELS = frame(sizes=(100,) * 3, centres=[[0, 30], [12, 0], [24, 15]])
WEIGHTS = np.random.default_rng(0).integers(1, 4, len(TABLE))
OTHERS = pl.DataFrame(
    {
        "id": [None, *range(2**60, 2**60 + len(TABLE) - 1)],
        "day": date(2020, 1, 1),
        "tags": [["x"]] * len(TABLE),
        "price": Decimal("1.50"),
    }
)

pytestmark = pytest.mark.filterwarnings("ignore:The best n_components")
each_estimator = pytest.mark.parametrize(
    "estimator",
    [
        GaussianMixture(3, random_state=0),
        BayesianGaussianMixture(3, random_state=0),
        GaussianMixtureSearch([1, 3], covariance_type="tied", random_state=0),
        GMMClassifier(random_state=0),
        GMMOutlierDetector(3, random_state=0),
        GMMFeatureSplitter(3, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)


@pytest.fixture(params=["polars", "arrow"])
def convert(request):
    def convert(table):
        table = pl.from_pandas(table) if isinstance(table, pd.DataFrame) else table
        return table if request.param == "polars" else table.to_arrow()

    return convert


@each_estimator
def test_every_method_agrees_with_pandas(estimator, convert):
    table = TABLE.assign(y=LABELS, w=WEIGHTS)
    expected = clone(estimator).fit(table, "y", sample_weight="w")
    model = clone(estimator).fit(convert(table), "y", sample_weight="w")
    assert model.feature_names_in_.tolist() == ["a", "b"]
    swapped = convert(TABLE[["b", "a"]])
    for method in "predict", "predict_proba", "score_samples", "decision_function":
        if hasattr(model, method):
            np.testing.assert_allclose(
                getattr(model, method)(swapped), getattr(expected, method)(TABLE)
            )
    result = model.transform(swapped)
    assert type(result) is type(swapped)
    pd.testing.assert_frame_equal(result.to_pandas(), expected.transform(TABLE))
    assert model.transform(swapped[:0]).shape == (0, result.shape[1])


@each_estimator
def test_append_keeps_the_users_columns(estimator, convert):
    own = OTHERS.hstack(pl.from_pandas(TABLE.astype("float32")))
    model = clone(estimator).set_params(columns=["a", "b"])
    result = model.fit_transform(convert(own), LABELS, append=True)
    assert result.select(own.columns).equals(convert(own))
    assert result.select(own.columns).schema == convert(own).schema
    assert result.shape[1] > own.width


def test_nulls_are_missing(convert):
    incomplete = (TABLE * 100).round().astype({"a": "Int32"})
    incomplete.iloc[::7, 0] = None
    with pytest.raises(ValueError, match="'a' has missing values"):
        GaussianMixture().fit(convert(incomplete))
    model = GaussianMixture(3, missing="skip", random_state=0).fit(convert(incomplete))
    assert_same_fit(model, clone(model).fit(incomplete.dropna()))
    clusters = pl.DataFrame(model.transform(convert(incomplete)))["cluster"]
    assert clusters.dtype == pl.Int64
    assert clusters.is_null().to_list() == incomplete.a.isna().tolist()


def test_impute_changes_only_columns_with_holes(convert):
    incomplete = TABLE.assign(a=TABLE.a.mask(WEIGHTS == 1), b=TABLE.b.astype("int16"))
    own = OTHERS.hstack(pl.from_pandas(incomplete))
    model = GaussianMixture(3, missing="marginalize", random_state=0).fit(incomplete)
    result = model.impute(convert(own))
    assert result.schema == convert(own).schema
    assert pl.DataFrame(result).drop("a").equals(own.drop("a"))
    np.testing.assert_allclose(result["a"], model.impute(incomplete).a)
    assert model.impute(result).equals(result)


@pytest.mark.parametrize("output", ["soft", "hard", "masked"])
@pytest.mark.parametrize("append", [False, True])
def test_the_splitter_goes_there_and_back(convert, output, append):
    own = pl.from_pandas(TABLE).hstack(OTHERS)
    model = GMMFeatureSplitter(3, output=output, columns=["a"], random_state=0)
    back = model.inverse_transform(model.fit_transform(convert(own), append=append))
    assert back.schema == convert(own).schema
    np.testing.assert_allclose(back["a"], TABLE.a)
    assert pl.DataFrame(back).drop("a").equals(own.drop("a"))


@pytest.mark.parametrize("classes", [[2**60, 2**60 + 1, 7], ["x", "y", "z"], [True, False, True]])
def test_labels_keep_their_type_beside_nulls(convert, classes):
    labels = [None, *(classes[label] for label in LABELS[1:])]
    table = convert(pl.from_pandas(TABLE).with_columns(y=pl.Series(labels)))
    for y in "y", table["y"]:
        model = GMMClassifier(columns=["a", "b"], missing="skip").fit(table, y)
        assert model.classes_.tolist() == sorted(set(classes))
        assert pl.DataFrame(model.transform(table))["prediction"].to_list()[1:] == labels[1:]


def test_columns_that_are_no_numbers_are_named(convert):
    for name in "day", "tags":
        with pytest.raises((TypeError, ValueError), match=f"Column '{name}'"):
            GaussianMixture(columns=name).fit(convert(OTHERS))


def test_a_record_batch_has_names():
    model = GaussianMixture(3, random_state=0).fit(TABLE)
    assert (model.predict(pa.record_batch(TABLE[["b", "a"]])) == model.predict(TABLE)).all()


@pytest.mark.parametrize(("library", "kind"), [("pandas", pd.DataFrame), ("polars", pl.DataFrame)])
def test_set_output_decides_the_kind(convert, library, kind):
    model = GaussianMixture().set_output(transform=library)
    assert type(model.fit_transform(convert(TABLE))) is kind


def test_sources_that_are_not_in_memory_point_to_dask():
    table = pa.table(TABLE)
    for source in pl.from_pandas(TABLE).lazy(), pyarrow.dataset.dataset(table), table.to_reader():
        with pytest.raises(TypeError, match=r"dask\.dataframe\.read_parquet"):
            GaussianMixture().fit(source)


def test_names_on_one_side_only(convert):
    X = TABLE.to_numpy()
    for unnamed in X, chunked(X):
        with pytest.warns(UserWarning, match="X does not have valid feature names, but Gauss"):
            GaussianMixture().fit(convert(TABLE)).predict(unnamed)
    with pytest.warns(UserWarning, match="X has feature names, but Gauss") as caught:
        GaussianMixture().fit(X).score(convert(TABLE))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):  # numbers are no names
        GaussianMixture().fit(pd.DataFrame(X)).predict(X)
        GaussianMixture().fit(X).predict(pd.DataFrame(X))


def test_warnings_from_code_run_by_exec():
    program = compile("model.predict(X)", "<cell>", "exec")
    with pytest.warns(UserWarning, match="feature names") as caught:
        exec(program, {"model": GaussianMixture().fit(TABLE), "X": TABLE.to_numpy()})
    assert caught[0].filename == "<cell>"


def test_a_stored_index_is_no_feature(convert, tmp_path):
    TABLE.set_axis(WEIGHTS).to_parquet(tmp_path / "rows")
    stored = convert(pl.read_parquet(tmp_path / "rows"))
    assert GaussianMixture(3).fit(stored).feature_names_in_.tolist() == list(TABLE)


def test_dates_match_in_any_table_and_times_are_refused(convert):
    days = np.array([date(2020, 1, 1), date(2021, 1, 1), date(2022, 1, 1)])[LABELS]
    table = TABLE.assign(day=days)
    mixture = GaussianMixture(3, categorical_features=["day"], random_state=0).fit(table)
    classifier = GMMClassifier().fit(table, "day")
    assert mixture.score(convert(table)) == mixture.score(table)
    assert classifier.score(convert(table), "day") == 1
    times = table.assign(day=pd.to_datetime(days))
    with pytest.raises(ValueError, match="'day' holds Timestamp"):
        mixture.score(times)
    with pytest.raises(ValueError, match="y holds Timestamp"):
        classifier.score(times, "day")


def test_an_enum_stays_one():
    kinds = pl.Series("kind", np.array(["x", "z", "y"])[LABELS], pl.Enum(["z", "y", "x"]))
    table = pl.from_pandas(TABLE).with_columns(kinds)
    scored = GMMClassifier().fit(table, "kind").transform(table, append=True)
    assert (scored["prediction"] == kinds).all()
    assert scored["prediction"].dtype == kinds.dtype


def test_sparse_columns_and_big_endian_labels():
    sparse = TABLE.astype(pd.SparseDtype(float, 0))
    assert GMMClassifier().fit(sparse, LABELS.astype(">i4")).score(TABLE, LABELS) == 1
