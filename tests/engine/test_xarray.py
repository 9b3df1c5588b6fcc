"""Grids: each cell is a row, and results keep the dimensions, coordinates and chunks."""

import subprocess
import sys

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import daskgmm
from daskgmm import GaussianMixture, GMMClassifier, GMMFeatureSplitter, GMMOutlierDetector
from tests.helpers import assert_same_fit, frame

DIMS, SHAPE, CHUNKS = ("time", "y", "x"), (4, 20, 30), {"time": 2, "y": 12, "x": -1}
TABLE, LABELS = frame(sizes=(800,) * 3)
TABLE.loc[np.tile(np.arange(600) < 70, 4), "a"] = np.nan  # land
OPTIONS = {"missing": "skip", "random_state": 0, "columns": ["a", "b"]}


def make_grid():
    coords = {
        "time": pd.date_range("2020", periods=4),
        "y": np.linspace(-60, 60, 20),
        "area": (DIMS[1:], np.arange(600.0).reshape(20, 30) % 3 + 1),
    }
    variables = {
        name: (DIMS, TABLE[name].to_numpy().reshape(SHAPE), {"units": "m"}) for name in "ab"
    }
    variables["kind"] = DIMS, LABELS.reshape(SHAPE)
    variables["bounds"] = ("time", "side"), np.zeros((4, 2))
    return xr.Dataset(variables, coords, {"title": "sea"})


GRID = make_grid()
ARRAY = GRID[["a", "b"]].to_dataarray("band").transpose(..., "band")
MODEL = GaussianMixture(3, **OPTIONS).fit(TABLE)


def refuse(*_, **__):
    raise AssertionError("The data was loaded.")


def flat(result):
    return result.transpose(*DIMS, ...).to_numpy().reshape(len(TABLE), *result.shape[3:])


def floats(column):
    return column.to_numpy(float, na_value=np.nan)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("sea") / "sea.zarr"
    GRID.chunk(CHUNKS).to_zarr(path, consolidated=False)
    return xr.open_zarr(path, consolidated=False)


@pytest.fixture(params=["zarr", "memory", "array", "chunked array"])
def grid(request, store):
    chunked = ARRAY.chunk(CHUNKS | {"band": 1})
    return {"zarr": store, "memory": GRID, "array": ARRAY, "chunked array": chunked}[request.param]


@pytest.mark.parametrize(
    "model",
    [
        GaussianMixture(3),
        daskgmm.BayesianGaussianMixture(n_components=3),
        daskgmm.GaussianMixtureSearch((1, 3, 4), covariance_type="diag"),
        GMMClassifier(),
        GMMOutlierDetector(3),
        GMMFeatureSplitter(2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_every_method_gives_what_it_does_for_the_table(grid, model):
    model = clone(model).set_params(**OPTIONS)
    expected = clone(model).fit(TABLE, LABELS).transform(TABLE)
    model.fit(grid, GRID.kind)
    like = grid["a"] if isinstance(grid, xr.Dataset) else grid.isel(band=0, drop=True)
    methods = "predict_proba", "score_samples", "decision_function", "predict"
    with dask.config.set(scheduler=refuse):
        columns = model.transform(grid)
        results = {name: getattr(model, name)(grid) for name in methods if hasattr(model, name)}
    assert set(columns) - {"kind", "bounds"} == set(expected)  # the splitter keeps those
    for result in *columns[list(expected)].values(), *results.values():
        assert result.dims[:3] == DIMS
        assert "daskgmm" not in str(result.name)
        assert (result.chunks and result.chunks[:3]) == like.chunks
        assert result.dtype == result.compute().dtype
        xr.testing.assert_identical(result.area, like.area)
    for name in expected:
        np.testing.assert_allclose(flat(columns[name]), floats(expected[name]), atol=1e-5)
    sea = TABLE.a.notna().to_numpy()
    for name, result in results.items():
        np.testing.assert_allclose(flat(result)[sea], getattr(model, name)(TABLE[sea]), atol=1e-9)
        assert np.isnan(flat(result)[~sea]).all()


def test_each_chunk_is_read_once_and_stays_whole():
    shapes = []

    def read(block):
        shapes.append(block.shape)
        return block

    data = GRID.chunk(CHUNKS)
    data["a"] = DIMS, data.a.data.map_blocks(read, meta=np.empty((0, 0, 0)))
    result = MODEL.transform(data)
    assert not any(
        "rechunk" in name or "reshape" in name for name in result.cluster.data.dask.layers
    )
    result.compute()
    assert sorted(shapes) == [(2, 8, 30)] * 2 + [(2, 12, 30)] * 2


def test_results_go_back_to_zarr(store, tmp_path):
    result = MODEL.transform(store, append=True)
    result.to_zarr(tmp_path / "out.zarr", consolidated=False)
    written = xr.open_zarr(tmp_path / "out.zarr", consolidated=False)
    xr.testing.assert_identical(written[list(GRID)], GRID)
    np.testing.assert_array_equal(flat(written.cluster), floats(MODEL.transform(TABLE).cluster))


@pytest.mark.parametrize("form", ["name", "coordinate", "DataArray", "NumPy"])
def test_weights_repeat_along_the_dimensions_that_they_lack(store, form):
    weights = GRID.area.broadcast_like(GRID.a)
    data = store.reset_coords("area") if form == "name" else store
    passed = {"DataArray": GRID.area.T, "NumPy": weights.to_numpy()}.get(form, "area")
    model = GaussianMixture(3, **OPTIONS).fit(data, sample_weight=passed)
    assert_same_fit(model, clone(model).fit(TABLE, sample_weight=flat(weights)), 1e-6)
    expected = model.score(TABLE, sample_weight=flat(weights))
    assert model.score(data, sample_weight=passed) == pytest.approx(expected)


@pytest.mark.parametrize("chunks", [None, CHUNKS])
def test_classes_that_are_text(chunks):
    names = np.array(["ice", "open", "shelf"])
    data = GRID[["a", "b"]].assign(kind=(DIMS, names[GRID.kind]))
    data = data.chunk(chunks) if chunks else data
    model = GMMClassifier(missing="skip").fit(data, "kind")
    assert model.score(data, "kind") > 0.99
    found, sea = flat(model.predict(data)), TABLE.a.notna()
    assert found[sea].tolist() == model.predict(TABLE[sea]).tolist()
    assert pd.isna(found[~sea]).all()


def test_impute_changes_only_the_holes(grid):
    with dask.config.set(scheduler=refuse):
        filled = MODEL.impute(grid)
    assert filled.chunksizes == grid.chunksizes
    a = filled["a"] if isinstance(grid, xr.Dataset) else filled.sel(band="a")
    np.testing.assert_allclose(flat(a), MODEL.impute(TABLE).a)
    assert a.attrs == (GRID.a if isinstance(grid, xr.Dataset) else grid).attrs
    xr.testing.assert_equal(filled.where(grid.notnull()), grid.where(grid.notnull()))


def test_splitting_is_undone(store):
    splitter = GMMFeatureSplitter(2, columns=["b"], random_state=0).fit(store)
    back = splitter.inverse_transform(splitter.transform(store[list(store)[::-1]]))
    assert list(back) == list(store)
    xr.testing.assert_allclose(back, GRID)


@given(
    chunks=st.fixed_dictionaries({"time": st.integers(1, 4), "x": st.integers(11, 30)}),
    order=st.permutations(DIMS),
    chunked=st.sets(st.sampled_from("ab")),
)
def test_variables_pair_whatever_their_layout(chunks, order, chunked):
    variables = {"b": GRID.b.transpose(*order), "a": GRID.a}
    for name in chunked:
        variables[name] = variables[name].chunk(chunks if name == "a" else CHUNKS)
    scores = MODEL.score_samples(xr.Dataset(variables))
    np.testing.assert_allclose(flat(scores), MODEL.score_samples(TABLE))


def test_the_last_dimension_is_matched_by_name_or_else_by_position():
    expected = MODEL.score_samples(GRID)
    xr.testing.assert_allclose(MODEL.score_samples(ARRAY[..., ::-1]), expected)
    bare = ARRAY.drop_vars("band")
    with pytest.warns(UserWarning, match="feature names"):
        xr.testing.assert_allclose(MODEL.score_samples(bare), expected)
    model = GaussianMixture(3, missing="skip", random_state=0).fit(bare)
    assert list(model.transform(bare, append=True))[:3] == ["x0", "x1", "cluster"]
    with pytest.raises(ValueError, match="has 3 features"):
        model.predict(bare[..., [0, 1, 1]])


@pytest.mark.parametrize(
    ("data", "weights", "message"),
    [
        (GRID, None, "'bounds' has the dimensions .* `columns=`"),
        (GRID.b[0, 0], None, "a last one of features"),
        (GRID[["a"]], None, "missing values"),
        (GRID[["b"]], GRID.area[::-1], "sample_weight does not line up"),
        (GRID[["b"]], GRID.bounds, "sample_weight has the dimensions"),
        (GRID[["b"]], np.ones(7), "sample_weight has the shape"),
        (GRID[["b"]].assign(text=GRID.kind.astype(str) + ",5"), None, "'text' holds text"),
        (GRID[["b"]].assign(day=GRID.time.variable), None, "'day' has type datetime"),
    ],
)
def test_bad_input(data, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GaussianMixture().fit(data, sample_weight=weights)


@pytest.mark.parametrize("chunks", [None, 5])
def test_a_fill_value_is_missing_and_a_categorical_variable_is_read(chunks):
    values = np.random.default_rng(4).integers(100, size=(10, 20)).astype("int16")
    values[0, :5] = -999
    raw = xr.DataArray(values, dims=("y", "x"), attrs={"_FillValue": -999})
    kinds = "x", pd.Categorical(["u", "v"] * 10)
    grid = xr.Dataset({"a": raw.chunk(y=chunks) if chunks else raw, "kind": kinds})
    model = GaussianMixture(missing="marginalize").fit(grid)
    mean = values[values >= 0].mean()
    assert model.means_[0, 0] == pytest.approx(mean, 1e-3)
    assert model.categories_["kind"].tolist() == ["u", "v"]
    np.testing.assert_allclose(model.impute(grid).a, np.where(values < 0, mean, values), 1e-3)


def test_xarray_is_not_imported():
    program = "import sys, daskgmm; daskgmm.GaussianMixture().fit_transform([[0], [1], [3]]); "
    subprocess.run(
        [sys.executable, "-c", program + "assert 'xarray' not in sys.modules"], check=True
    )
