"""The estimators among Dask-ML's own, on arrays and on frames."""

from contextlib import contextmanager

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask_ml.decomposition import PCA
from dask_ml.linear_model import LogisticRegression
from dask_ml.model_selection import GridSearchCV, RandomizedSearchCV, train_test_split
from dask_ml.preprocessing import StandardScaler
from dask_ml.wrappers import Incremental, ParallelPostFit
from sklearn import config_context
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from daskgmm import (
    BayesianGaussianMixture,
    GaussianMixture,
    GaussianMixtureSearch,
    GMMClassifier,
    GMMFeatureSplitter,
    GMMOutlierDetector,
)
from tests.helpers import assert_same_fit, chunked, frame

TABLE, LABELS = frame(sizes=(200,) * 3, centres=[[0, 30, 9], [12, 0, -9], [24, 12, 27]])
MIDDLE = (LABELS == 1).astype(int)  # no line through column "a" sets this class apart

each_estimator = pytest.mark.parametrize(
    "estimator",
    [
        GaussianMixture(3, random_state=0),
        BayesianGaussianMixture(3, random_state=0),
        GaussianMixtureSearch([1, 3, 4], covariance_type="tied", random_state=0),
        GMMClassifier(random_state=0),
        GMMOutlierDetector(3, random_state=0),
        GMMFeatureSplitter(covariance_type="tied", random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)


@pytest.fixture(params=["array", "frame"])
def lazy(request):
    """Makes three blocks of a table or of labels."""

    def make(values):
        if request.param == "array":
            return chunked(np.asarray(values), 200)
        return dd.from_pandas(values if values.ndim == 2 else pd.Series(values), npartitions=3)

    return make


@contextmanager
def nothing_computed():
    def refuse(*_, **__):
        raise AssertionError("a lazy result was computed")

    with dask.config.set(scheduler=refuse):
        yield


def floats(result):
    assert dask.is_dask_collection(result)
    return np.asarray(result.compute(), float)


def to_array(X, lengths=None):
    return X.to_dask_array(lengths) if isinstance(X, dd.DataFrame) else X


@each_estimator
def test_after_the_scaler_and_pca(estimator, lazy):
    X, y = lazy(TABLE), lazy(LABELS)
    steps = StandardScaler(), FunctionTransformer(to_array), PCA(2, svd_solver="full")
    pipeline = make_pipeline(*steps, clone(estimator)).fit(X, y)
    with nothing_computed():
        result = pipeline.transform(X)
    reduced = floats(pipeline[:-1].transform(X))
    assert reduced.shape == (600, 2)
    expected = clone(estimator).fit(reduced, LABELS).transform(reduced)
    np.testing.assert_allclose(floats(result), expected, atol=1e-4)


def test_pca_can_be_fitted_on_a_frame():
    X = dd.from_pandas(TABLE, npartitions=3)
    steps = StandardScaler(), PCA(2, svd_solver="full"), GaussianMixture(3, random_state=0)
    assert adjusted_rand_score(floats(make_pipeline(*steps).fit_predict(X)), LABELS) == 1


def test_a_pipeline_keeps_a_frames_index_and_partitions():
    X = dd.from_pandas(TABLE.set_axis(TABLE.index * 3), npartitions=3)
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(3, random_state=0)).fit(X)
    with nothing_computed():
        found = pipeline.predict(X)
    assert found.divisions == X.divisions
    assert found.compute().index.equals(TABLE.index * 3)
    assert adjusted_rand_score(found.compute(), LABELS) == 1


@pytest.mark.filterwarnings("ignore:Dask configuration key:FutureWarning")  # from dask-glm
def test_the_splitter_lifts_logistic_regression(lazy):
    X, y = lazy(TABLE[["a"]]), chunked(MIDDLE, 200)
    convert = FunctionTransformer(to_array, kw_args={"lengths": True})
    raw = make_pipeline(convert, LogisticRegression(solver="lbfgs", max_iter=8))
    split = make_pipeline(GMMFeatureSplitter(3, random_state=0), clone(raw))
    accuracy = [(floats(model.fit(X, y).predict(X)) == MIDDLE).mean() for model in (raw, split)]
    assert accuracy[0] < 0.7 < 0.99 < accuracy[1]


def test_train_test_split(lazy):
    parts = train_test_split(lazy(TABLE), lazy(LABELS), test_size=0.3, shuffle=True, random_state=0)
    X_train, X_test, y_train, y_test = parts
    classifier = GMMClassifier(random_state=0).fit(X_train, y_train)
    assert classifier.score(X_test, y_test) == 1
    assert classifier.summary()["rows"].sum() == pytest.approx(len(X_train))
    mixture = GaussianMixture(3, random_state=0).fit(X_train)
    assert_same_fit(mixture, clone(mixture).fit(X_train.compute()), 1e-6)


@pytest.mark.parametrize("distributed", [False, True])
@pytest.mark.parametrize("kind", [GaussianMixture, GMMClassifier])
@pytest.mark.parametrize("searcher", [GridSearchCV, RandomizedSearchCV])
def test_searches_score_as_scikit_learn_does(searcher, kind, distributed, lazy, request):
    if distributed:
        request.getfixturevalue("client")
    # Classes that alternate along a line: one Gaussian for each cannot tell them apart.
    table = pd.DataFrame({"a": TABLE["a"] + 36 * (TABLE.index % 2)})
    labels = (LABELS + TABLE.index.to_numpy()) % 2
    X, y = lazy(table), lazy(labels) if kind is GMMClassifier else None
    options = {"n_iter": 2, "random_state": 0} if searcher is RandomizedSearchCV else {}
    k = 3 if kind is GMMClassifier else 6
    search = searcher(kind(random_state=0), {"n_components": [1, k]}, cv=2, **options).fit(X, y)
    assert search.best_params_ == {"n_components": k}
    expected = cross_val_score(kind(k, random_state=0), table, labels, cv=2).mean()
    assert search.best_score_ == pytest.approx(expected, abs=1e-4)
    with nothing_computed():
        found = search.predict(X)
    np.testing.assert_array_equal(floats(found), search.best_estimator_.predict(X.compute()))


def test_a_search_over_a_pipeline(lazy):
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(random_state=0))
    options = {"cv": 2, "cache_cv": False}  # Dask-ML's scaler overwrites cached NumPy folds
    search = GridSearchCV(pipeline, {"gaussianmixture__n_components": [1, 3]}, **options)
    assert adjusted_rand_score(floats(search.fit(lazy(TABLE)).predict(lazy(TABLE))), LABELS) == 1


def test_incremental_is_partial_fit_on_each_block(lazy):
    model = GaussianMixture(3, random_state=0)
    wrapper = Incremental(clone(model), shuffle_blocks=False).fit(lazy(TABLE))
    for start in 0, 200, 400:
        model.partial_fit(TABLE[start : start + 200])
    assert_same_fit(wrapper.estimator_, model)
    np.testing.assert_array_equal(floats(wrapper.predict(lazy(TABLE))), model.predict(TABLE))
    assert wrapper.partial_fit(lazy(TABLE)).estimator_.weight_seen_ == pytest.approx(1200)


@each_estimator
def test_parallel_post_fit(estimator, lazy):
    X = lazy(TABLE)
    rows = X.compute()
    wrapper = ParallelPostFit(clone(estimator)).fit(rows, LABELS)
    methods = ["transform", "predict", "predict_proba"]
    if isinstance(X, da.Array) and not isinstance(estimator, GMMClassifier):
        methods.pop()  # on arrays, the wrapper's `predict_proba` wants `classes_`
    for method in filter(lambda name: hasattr(estimator, name), methods):
        expected = np.asarray(getattr(wrapper.estimator, method)(rows), float)
        np.testing.assert_allclose(floats(getattr(wrapper, method)(X)), expected)


@each_estimator
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_set_output_keeps_dask_input_lazy(estimator, lazy):
    X, model = lazy(TABLE), clone(estimator).fit(TABLE, LABELS)
    with nothing_computed():
        with config_context(transform_output="pandas"):
            by_config = model.transform(X)
        by_method = make_pipeline(model).set_output(transform="pandas").transform(X)
    for result in by_config, by_method:
        assert isinstance(result, dd.DataFrame)
        assert len(result.columns) == len(model.get_feature_names_out())
        np.testing.assert_allclose(floats(result), np.asarray(model.transform(TABLE), float))
