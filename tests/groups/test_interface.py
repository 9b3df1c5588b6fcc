"""Keys, containers, schedulers, saving and refusals."""

import pickle

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn.mixture
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from sklearn.base import clone, is_outlier_detector
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

import daskgmm
from daskgmm import GaussianMixture, GMMOutlierDetector, PerGroup
from daskgmm._engine import graphs
from daskgmm._groups import fit
from tests.groups.data import FEATURES, MIXED, mixed, sensors
from tests.helpers import chunked, write_parts


def per_key(by="key", pooling=4, **parameters):
    return PerGroup(GaussianMixture(2, **{"random_state": 0} | parameters), by, pooling=pooling)


@pytest.fixture(scope="module")
def table():
    return sensors([1, 30, 60, 200], apart=2)


@pytest.fixture(scope="module")
def model(table):
    return per_key().fit(table)


@pytest.mark.parametrize("columns", [["a", "b"], ["a", "b", "paid", "kind"]])
@pytest.mark.parametrize("covariance_type", ["full", "tied", "spherical", "factor"])
def test_each_row_gets_the_answers_of_its_groups_model(columns, covariance_type):
    table = mixed([1, 50, 100])
    options = MIXED | {"log_features": columns[2:3], "covariance_type": covariance_type}
    model = per_key(columns=columns, prefix="own_", **options).fit(table)
    table.loc[:5, "key"], table.loc[7, "a"] = 7, 1e7
    methods = "predict", "predict_proba", "score_samples", "transform", "explain"
    answers = {method: pd.DataFrame(getattr(model, method)(table)) for method in methods}
    for key, rows in table.groupby("key"):
        for method, found in answers.items():
            wanted = pd.DataFrame(getattr(model.model_for(key), method)(rows)).set_axis(rows.index)
            assert_frame_equal(found.loc[rows.index], wanted, atol=1e-9)
    assert model.score(table) == pytest.approx(answers["score_samples"][0].mean())
    assert list(model.get_feature_names_out()) == list(answers["transform"])
    own = model.summary().query("key == 2").set_index("component").drop(columns=["key", "note"])
    assert_frame_equal(own, model.model_for(2).summary(), check_index_type=False)


KEYS = {
    "text": lambda keys: "sensor " + keys.astype(str),
    "category": lambda keys: keys.astype(str).astype("category"),
    "dates": lambda keys: pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(keys, "D"),
    "nullable": lambda keys: keys.astype("Int64"),
    "huge": lambda keys: (keys + 2**60).astype("int64[pyarrow]"),
}


@pytest.mark.parametrize("kind", KEYS)
def test_keys_of_any_type_give_the_same_models(kind, table, model, tmp_path):
    other = table.assign(key=KEYS[kind](table["key"]))
    per_key().fit(other).save(tmp_path / "model.gmm")
    fitted = daskgmm.load(tmp_path / "model.gmm")
    assert fitted.groups_.tolist() == sorted(other["key"].unique())
    assert_array_equal(fitted.score_samples(other), model.score_samples(table))
    assert_array_equal(fitted.model_for(fitted.groups_[1]).means_, model.model_for(1).means_)
    unknown = other.assign(key=other["key"].where(other.index < 0))
    assert_allclose(fitted.score_samples(unknown), model.global_.score_samples(table))


def test_keys_match_as_levels_do(table, model):
    assert_array_equal(
        model.predict_proba(table.astype({"key": float})), model.predict_proba(table)
    )
    named = table.assign(key=KEYS["text"](table["key"]))
    respelt = named.assign(key=named["key"].str.upper() + " ")
    assert_array_equal(per_key().fit(named).score_samples(respelt), model.score_samples(table))
    with pytest.raises(ValueError, match="Column 'key' holds 'sensor"):
        model.predict(named)


def test_several_columns_make_one_key_and_a_missing_one_makes_none(table, model):
    other = table.assign(site=np.where(table["key"] < 2, "north", "south"), key=table["key"] % 2)
    fitted = per_key(["site", "key"]).fit(other)
    assert fitted.groups_.equals(pd.MultiIndex.from_product([["north", "south"], [0, 1]]))
    assert_array_equal(fitted.score_samples(other[other.columns[::-1]]), model.score_samples(table))
    assert_array_equal(fitted.model_for(("south", 0)).means_, model.model_for(2).means_)
    assert list(fitted.summary())[:4] == ["site", "key", "component", "weight"]
    other.loc[table["key"] == 1, "site"] = None
    fitted = per_key(["site", "key"]).fit(other)
    assert len(fitted.groups_) == 3 and fitted.global_.weight_seen_ == len(table)
    assert_array_equal(fitted.model_for((None, 1)).means_, fitted.global_.means_)


def test_arrays_hold_their_keys_in_a_column(table, model):
    values = table[["key", *FEATURES]].to_numpy()
    fitted = per_key(0).fit(chunked(values, 100))
    assert_allclose(fitted.score_samples(values), model.score_samples(table), atol=1e-3)
    for method in "predict", "predict_proba", "transform", "explain":
        lazy, eager = (getattr(fitted, method)(each) for each in (chunked(values, 100), values))
        assert_frame_equal(pd.DataFrame(lazy.compute()).reset_index(drop=True), pd.DataFrame(eager))
    with pytest.raises(ValueError, match="with the keys in their places"):
        fitted.predict(values[:, 1:])


def test_skipped_rows_keep_their_places(table):
    table = table.assign(a=table["a"].mask((table.index % 10 == 0) | (table["key"] == 0)))
    with pytest.warns(UserWarning, match="1 of 4 groups"):
        model = per_key(missing="skip").fit(table)
    assert_array_equal(np.isnan(model.score_samples(table)), table["a"].isna())
    assert "skipped" in model.summary()["note"][0]


def test_results_are_lazy_and_line_up_with_the_input(table, model, tmp_path):
    lazy = write_parts(table.assign(other="text"), tmp_path)
    lazy = lazy[(lazy["key"] != 2) & (lazy["a"] < 9)]
    with dask.config.set(scheduler=lambda *_: pytest.fail("computed")):
        joined = lazy.assign(score=model.score_samples(lazy))
        wide = model.transform(lazy, append=True)
    rows = lazy.compute()
    assert wide.npartitions == lazy.npartitions
    assert_frame_equal(joined.compute(), rows.assign(score=model.score_samples(rows)))
    assert_frame_equal(wide.compute(), model.transform(rows, append=True))
    assert model.predict(lazy[lazy["a"] > 100]).compute().empty


@pytest.mark.parametrize("scheduler", ["threads", "client"])
def test_a_shuffle_gives_the_same_models(scheduler, request, monkeypatch, tmp_path):
    table = mixed([600, *[20] * 30]).assign(w=lambda t: t.index % 3)
    lazy, detector = write_parts(table, tmp_path / "rows"), GMMOutlierDetector(2, **MIXED)
    lazy = lazy[lazy["a"] > -1]
    monkeypatch.setattr(fit, "MOST_ROWS", 300)
    model = PerGroup(detector, "key", pooling=8)
    gathered = clone(model).fit(lazy, sample_weight="w")
    if scheduler == "client":
        request.getfixturevalue("client")
    monkeypatch.setattr(fit, "MOST_GATHERED", 0)
    monkeypatch.setattr(fit, "_PART_VALUES", 1000)
    (spilled := tmp_path / "spilled").mkdir()
    with dask.config.set(temporary_directory=str(spilled)):
        model.fit(lazy, sample_weight="w")
    assert_frame_equal(model.summary(), gathered.summary(), rtol=1e-9)
    assert_allclose(model.score_samples(lazy).compute(), gathered.score_samples(lazy.compute()))
    assert not list(spilled.iterdir())


def test_the_model_is_in_one_task_however_many_partitions_there_are():
    table = sensors([2] * 2000)
    results = (
        per_key().fit(table).transform(dd.from_pandas(table, 20)),
        per_key(2).fit(table.to_numpy()).predict(chunked(table.to_numpy())),
    )
    for result in results:
        tasks = dict(dask.optimize(result)[0].__dask_graph__()).values()
        assert sum(len(pickle.dumps(task)) > 100_000 for task in tasks) == 1


@pytest.mark.filterwarnings("error:Sending large graph")
def test_a_large_model_goes_to_a_cluster_outside_the_graph(client, monkeypatch):
    table = sensors([2] * 2000)
    model, lazy = per_key().fit(table), dd.from_pandas(table[:50], 3)
    monkeypatch.setattr(graphs, "_LARGEST_PART", 80_000)
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": 100_000}):
        scores = model.score_samples(lazy)
        for _ in range(2):
            assert_allclose(scores.compute(), model.score_samples(table[:50]))
        assert model.score(lazy) == pytest.approx(model.score(table[:50]))
        with pytest.warns(UserWarning, match="feature names"):
            labels = model.predict(lazy.to_dask_array())
        assert_array_equal(labels.compute(), model.predict(table[:50]))


def test_it_clones_pickles_and_tunes_as_a_wrapper(table, model):
    copy = clone(model).set_params(estimator__n_components=1)
    assert model.estimator.n_components == 2 and not hasattr(model.estimator, "means_")
    with pytest.raises(NotFittedError):
        copy.predict(table)
    assert_frame_equal(pickle.loads(pickle.dumps(model)).transform(table), model.transform(table))
    search = GridSearchCV(copy, {"estimator__n_components": [1, 2]}, cv=2).fit(table)
    assert search.best_params_ == {"estimator__n_components": 2}
    assert is_outlier_detector(PerGroup(GMMOutlierDetector(), "key"))


def test_a_saved_detector_answers_as_it_did(tmp_path):
    table = mixed([60, 60])
    model = PerGroup(GMMOutlierDetector(**MIXED), ["key"], pooling=8).fit(table)
    model.save(tmp_path / "model.gmm")
    loaded = daskgmm.load(tmp_path / "model.gmm")
    assert_frame_equal(loaded.transform(table), model.transform(table), check_exact=True)
    assert_frame_equal(loaded.summary(), model.summary(), check_exact=True)
    assert repr(loaded) == repr(model) and loaded.pooling_ == 8


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"by": "absent"}, "missing the column"),
        ({"by": []}, "by must name"),
        ({"by": ["key", "a", "b"]}, "0 feature"),
        ({"by": "empty"}, "No row of X has a key"),
        ({"by": "mixture"}, "several types"),
        ({"pooling": -1}, "pooling"),
        ({"estimator": sklearn.mixture.GaussianMixture()}, "must be daskgmm's"),
        ({"estimator": GaussianMixture(noise=True)}, "noise"),
        ({"estimator": GMMOutlierDetector(method="component"), "pooling": 0}, "light components"),
    ],
)
def test_a_refused_fit_leaves_the_model_as_it_was(parameters, message, table):
    model = per_key(columns=FEATURES).fit(table)
    before = model.score_samples(table)
    wider = table.assign(empty=np.nan, mixture=[1, "one", 2] * (len(table) // 3))
    with pytest.raises(ValueError, match=message):
        model.set_params(**parameters).fit(wider)
    assert_array_equal(model.score_samples(table), before)


def test_too_many_groups_are_refused_before_any_fit(table, monkeypatch):
    monkeypatch.setattr(fit, "free_memory", lambda: 100_000)
    with pytest.raises(ValueError, match="too many groups for the memory"):
        per_key().fit(table.assign(key=table.index, a=np.inf))
