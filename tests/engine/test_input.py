"""Ordinary data in every form gives the same fit, and bad data a clear error."""

import io
import sys
from decimal import Decimal
from io import StringIO

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import sparse

from daskgmm import GaussianMixture
from tests.helpers import assert_same_fit, chunked, counted, frame, write_parts

TABLE = (frame()[0] * 100).round()
X = TABLE.to_numpy()
WEIGHTS = np.random.default_rng(0).integers(1, 4, len(X)).astype(float)


def fit(data, sample_weight=None, **options):
    return GaussianMixture(3, random_state=0, **options).fit(data, sample_weight=sample_weight)


def lazy(table, n=6):
    return dd.from_pandas(table, npartitions=n, sort=False)


def unknown(array):
    return array[chunked(np.ones(len(X), bool), array.chunks[0][0])]


LAYOUTS = {
    "list": lambda: X.tolist(),
    "fortran": lambda: np.asfortranarray(X),
    "objects": lambda: TABLE.astype(object),
    "decimals": lambda: TABLE.map(Decimal),
    "unknown chunks": lambda: unknown(chunked(X)),
    "empty chunks": lambda: da.from_array(X, chunks=((0, 1000, 0, 1400), 2)),
    "column chunks": lambda: da.from_array(X.astype(int), chunks=(500, 1)),
    "repeated index": lambda: lazy(TABLE.set_axis(np.arange(len(X)) % 7)),
    "filtered": lambda: lazy(pd.concat([TABLE + 1e6, TABLE], ignore_index=True)).query("a < 1e5"),
    **{
        dtype: lambda dtype=dtype: lazy(TABLE.astype(dtype))
        for dtype in ("float32", "int32", "Int64", "Float64", "float64[pyarrow]", "int64[pyarrow]")
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    data, expected = LAYOUTS[layout](), fit(X)
    model = fit(data)
    assert_same_fit(model, expected)
    assert (np.asarray(model.predict(data)) == expected.predict(X)).all()


@pytest.mark.parametrize("dtype", [bool, "boolean", "bool[pyarrow]"])
def test_booleans_are_zero_and_one(dtype):
    flagged = TABLE.assign(flag=WEIGHTS > 1)
    assert_same_fit(fit(lazy(flagged.astype({"flag": dtype}))), fit(flagged.to_numpy(float)))


def test_columns_by_name_and_position():
    wide = TABLE.assign(note="text")[["note", "b", "a"]]
    assert_same_fit(fit(lazy(wide), columns=["a", "b"]), fit(X))
    assert_same_fit(fit(wide, columns=[2, 1]), fit(X))
    padded = np.insert(X, 1, np.nan, axis=1)
    assert (fit(padded, columns=[0, 2]).predict(chunked(padded)) == fit(X).predict(X)).all()
    assert (fit(TABLE).predict(wide) == fit(X).predict(X)).all()


PAIRINGS = {
    "name": lambda: (lazy(TABLE.assign(w=WEIGHTS)), "w"),
    "series": lambda: (lazy(TABLE), lazy(pd.Series(WEIGHTS))),
    "series in other partitions": lambda: (lazy(TABLE), lazy(pd.Series(WEIGHTS), 4)),
    "numpy for a frame": lambda: (lazy(TABLE), WEIGHTS),
    "array for a frame": lambda: (lazy(TABLE), chunked(WEIGHTS, 400)),
    "array in as many other chunks": lambda: (chunked(X, 400), chunked(WEIGHTS, 450)),
    "array in other chunks": lambda: (chunked(X), chunked(WEIGHTS, 333)),
    "unknown chunks": lambda: (unknown(chunked(X)), unknown(chunked(WEIGHTS))),
    "lazy for numpy": lambda: (X, chunked(WEIGHTS)),
    "list": lambda: (chunked(X), WEIGHTS.tolist()),
}


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_weights_line_up(pairing):
    assert_same_fit(fit(*PAIRINGS[pairing]()), fit(X, WEIGHTS))


def test_weights_from_the_same_parquet_files(tmp_path):
    """Dask merges partitions differently for each projection."""
    trips = write_parts(TABLE.assign(w=WEIGHTS, c=1.0, d=2.0, e=3.0), tmp_path, 16)
    assert_same_fit(fit(trips[["a", "b"]], trips.w), fit(X, WEIGHTS))


def test_weights_that_are_shares():
    assert_same_fit(fit(X, np.full(len(X), 1e-9)), fit(X), 1e-7)


def test_skip_leaves_rows_out():
    incomplete = TABLE.astype("Float64")
    incomplete.iloc[::9, 1] = None
    assert_same_fit(fit(lazy(incomplete), missing="skip"), fit(incomplete.dropna()))


def changed(value):
    table = TABLE.copy()
    table.iloc[-1, 1] = value
    return table


BAD_TABLES = {
    r"'b' has missing values \(NaN\).*skip": changed(np.nan),
    "'b' holds infinity": changed(-np.inf),
    "'b' holds infinity or a value beyond": changed(1e200),
    "'c' holds text.*'1,5'.*decimal=": pd.read_csv(StringIO("a;c\n1;2\n2;1,5\n3;4"), sep=";"),
    "'c' has type complex": TABLE.assign(c=1j),
    "'c' has type datetime.*total_seconds": TABLE.assign(c=pd.Timestamp("2020-01-01")),
    "no rows": TABLE.iloc[:0],
    "only 2 distinct.*n_components = 3": pd.concat([TABLE.iloc[:2]] * 50, ignore_index=True),
}


@pytest.mark.parametrize("message", BAD_TABLES)
@pytest.mark.parametrize("wrap", [lambda table: table, lambda table: lazy(table, 2)])
def test_bad_tables(message, wrap):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        fit(wrap(BAD_TABLES[message]))
    assert caught.type in (ValueError, TypeError)


@pytest.mark.parametrize(
    ("message", "data", "options"),
    [
        ("duplicate column", TABLE.set_axis(["a", "a"], axis=1), {}),
        ("duplicates", TABLE, {"columns": ["a", "a"]}),
        ("missing the column.*'z'", TABLE, {"columns": ["a", "z"]}),
        ("Sparse", sparse.csr_array(X), {}),
        ("to_frame", lazy(TABLE).a, {}),
        ("2D", chunked(WEIGHTS), {}),
        ("not negative", X, {"sample_weight": -WEIGHTS}),
        ("below the limit of 1e\\+100", X, {"sample_weight": 1e120 * WEIGHTS}),
        ("flat list", TABLE, {"columns": [["a", "b"]]}),
        (r"\(NaN\) for its name", TABLE.set_axis(["a", None], axis=1), {}),
        ("'c' holds lists", TABLE.assign(c=[[1]] * len(X)), {}),
        ("structured array", TABLE.to_records(), {}),
        ("zero", X, {"sample_weight": 0 * WEIGHTS}),
        ("does not line up", X, {"sample_weight": WEIGHTS[1:]}),
        ("does not line up", lazy(TABLE), {"sample_weight": WEIGHTS[1:]}),
        ("does not line up", lazy(TABLE), {"sample_weight": lazy(pd.Series(WEIGHTS[1:]))}),
        ("400 rows and", lazy(TABLE), {"sample_weight": chunked(WEIGHTS, 450)}),
        ("indexes differ", lazy(TABLE), {"sample_weight": lazy(pd.Series(WEIGHTS)[::-1])}),
        ("cache_size", X, {"cache_size": "lots"}),
        ("means_init should have the shape", X, {"means_init": X[:2]}),
        ("weights_init.*sum to 1", X, {"weights_init": [1, 1, 1]}),
        ("precisions_init.*positive-definite", X, {"precisions_init": np.ones((3, 2, 2))}),
        ("singular", np.c_[X, X], {"reg_covar": 0, "init_params": "kmeans"}),
    ],
)
def test_bad_arguments(message, data, options):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(data, **options)


def test_bad_input_at_predict_time():
    model = fit(TABLE)
    with pytest.raises(ValueError, match=r"missing the column.*'b'"):
        model.predict(lazy(TABLE[["a"]]))
    with pytest.raises(ValueError, match="'b' has missing values"):
        model.predict(lazy(changed(np.nan))).compute()


def test_a_model_too_large_is_refused_before_any_read():
    table, reads = counted(pd.DataFrame(np.zeros((6, 2000))))
    with pytest.raises(ValueError, match=r"too large.*250,000,000"):
        GaussianMixture(100).fit(table)
    assert not reads


@pytest.mark.skipif(sys.platform != "linux", reason="other systems enforce no such limit")
def test_a_model_too_large_for_the_free_memory_is_refused_before_any_read():
    table, reads = counted(pd.DataFrame(np.zeros((6, 2000))))
    process = psutil.Process()
    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 10**9, limits[1]))
    try:
        with pytest.raises(ValueError, match=r'takes about 3.9 GB, of \d.\d GB.*"factor"'):
            GaussianMixture(10).fit(table)
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)
    assert not reads


def test_distinct_rows_that_the_sample_missed():
    rows = np.zeros((3_000_000, 1))
    rows[[5, -5], 0] = 1, 7
    with pytest.warns(UserWarning, match="only 1 row"):
        assert fit(chunked(rows, 500_000)).means_.ravel().tolist() == [0, 1, 7]


@pytest.mark.parametrize("wrap", [lambda series: series, lambda series: lazy(series, 4)])
def test_a_series_in_another_order_than_a_dask_frame(wrap):
    weights = pd.Series(WEIGHTS).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="indexes differ"):
        fit(lazy(TABLE), wrap(weights))


@pytest.mark.parametrize("missing", ["skip", "marginalize"])
@pytest.mark.parametrize(("width", "bits"), [(8, 0x7FF00000000007A2), (4, 0x7F800001)])
def test_a_signalling_nan_is_missing_without_a_warning(missing, width, bits):
    quiet, signalling = X.astype(f"f{width}"), X.astype(f"f{width}")
    quiet[::9, 0], signalling.view(f"u{width}")[::9, 0] = np.nan, bits
    model = fit(signalling, missing=missing)
    assert_same_fit(model, fit(quiet, missing=missing), 0)
    np.testing.assert_array_equal(model.transform(signalling), model.transform(quiet))
    np.testing.assert_array_equal(model.impute(signalling), model.impute(quiet))


def test_object_arrays():
    mixed = TABLE.assign(note="x").to_numpy()
    assert_same_fit(fit(mixed, columns=[0, 1]), fit(X))
    with pytest.raises(ValueError, match="Column 2 holds text"):
        fit(mixed, categorical_features="from_dtype")


def test_an_array_whose_order_is_ambiguous():
    with pytest.raises(ValueError, match="pass a frame"):
        fit(TABLE.assign(c=1), columns=["b", "a"]).predict(X)


def test_an_empty_column_from_a_trailing_separator():
    table = pd.read_csv(io.StringIO("a,b,\n1,2,\n3,5,\n4,4,\n"))
    with pytest.raises(ValueError, match=r"'Unnamed: 2' has only missing.*leave it out"):
        GaussianMixture().fit(table)
