import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax
from scipy.stats import multivariate_normal
from sklearn.datasets import load_iris, make_moons

from benchmarks.data import blobs
from daskgmm import BayesianGaussianMixture, GaussianMixtureSearch, GMMClassifier
from tests.helpers import chunked, counted, frame

TABLE, LABELS = frame()
WORDS = np.array(["owl", "cat", "ant"])[LABELS]


def test_one_component_is_quadratic_discriminant_analysis():
    X, y = (each[20:] for each in load_iris(return_X_y=True))
    joint = [
        multivariate_normal(X[y == c].mean(axis=0), np.cov(X[y == c].T, bias=True)).logpdf(X)
        + np.log(np.mean(y == c))
        for c in range(3)
    ]
    model = GMMClassifier(1, calibrate=False).fit(chunked(X, 40), chunked(y, 40))
    assert_allclose(model.predict_log_proba(X), log_softmax(joint, axis=0).T, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("priors", "share"), [("empirical", 0.02), ("uniform", 0.5), ({1: 0.1, 0: 0.9}, 0.1)]
)
def test_probabilities_are_calibrated(priors, share):
    X, y = blobs(sizes=(98_000, 2000), centres=[[0], [2]])
    truth = expit(2 * X[:, 0] - 2 + np.log(share / (1 - share)))
    assert abs(GMMClassifier(priors=priors).fit(X, y).predict_proba(X)[:, 1] - truth).mean() < 0.01


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(WORDS),
        pd.Series(LABELS == 0),
        pd.Series(LABELS * 10, dtype="int8"),
        pd.Series(LABELS, dtype="Int64"),
        pd.Series(WORDS, dtype=pd.CategoricalDtype(["owl", "cat", "bee", "ant"], ordered=True)),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_come_back_as_given(labels):
    lazy = dd.from_pandas(TABLE.assign(y=labels), npartitions=4)
    model = GMMClassifier(random_state=0).fit(lazy, "y")
    assert model.feature_names_in_.tolist() == ["a", "b"]
    pd.testing.assert_series_equal(
        model.predict(lazy).compute(), lazy.y.compute(), check_names=False
    )
    assert model.predict(TABLE).tolist() == labels.tolist()
    assert model.score(lazy, "y") == 1


def test_unknown_categories():
    lazy = dd.from_pandas(TABLE.assign(y=WORDS).sort_values("y"), npartitions=5, sort=False)
    lazy = lazy.astype({"y": "category"})
    scored = GMMClassifier().fit(lazy, "y").transform(lazy).compute()
    assert list(scored) == ["prediction", "proba_ant", "proba_cat", "proba_owl"]
    assert scored.prediction.dtype == "category"
    assert scored.prediction.tolist() == sorted(WORDS)


def test_moons():
    X, y = make_moons(1000, noise=0.1, random_state=0)
    assert GMMClassifier(4, random_state=0).fit(X, y).score(X, y) >= 0.995


@pytest.mark.parametrize("rows", [1, 3])
def test_a_tiny_class(rows):
    X, y = blobs(sizes=(500, 500, rows))
    with pytest.warns(UserWarning, match="Class 2"):
        model = GMMClassifier(2, random_state=0).fit(X, y)
    assert [len(each.weights_) for each in model.gmms_.values()] == [2, 2, 1]
    assert (model.predict(X + 0.3) == y).all()


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_a_column_constant_within_one_class(unit):
    noise = unit * np.random.default_rng(0).normal(size=len(TABLE))
    model = GMMClassifier().fit(TABLE.assign(c=noise * (LABELS > 0)), LABELS)
    assert model.score(TABLE.assign(c=0.0), LABELS) == 1
    assert model.score(TABLE.assign(c=noise), LABELS) > 0.99


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": {False: 2}},
        {"mixture": GaussianMixtureSearch(range(1, 5))},
        {"mixture": BayesianGaussianMixture(4)},
    ],
)
def test_components_by_class(options):
    summary = GMMClassifier(random_state=0, **options).fit(TABLE, LABELS == 0).summary()
    assert summary[summary.weight > 0.01]["class"].tolist() == [False, False, True]


def test_passes_do_not_grow_with_classes():
    X = np.random.default_rng(0).normal(size=(30_000, 2))
    assert GMMClassifier().fit(chunked(X, 5000), np.arange(len(X)) % 500).n_passes_ == 2


def test_weights():
    weights = np.where(LABELS == 0, 2, 1)
    model = GMMClassifier().fit(TABLE.assign(w=weights), LABELS, sample_weight="w")
    assert_allclose(model.priors_, [0.5, 0.25, 0.25])
    assert model.score(TABLE, np.zeros_like(LABELS), sample_weight=weights) == 0.5


def test_missing_labels_and_values():
    labels = pd.Series(WORDS).mask(TABLE.index < 100)
    with pytest.raises(ValueError, match="missing labels"):
        GMMClassifier().fit(TABLE, labels)
    model = GMMClassifier(missing="skip").fit(TABLE, labels)
    assert model.summary().rows.sum() == len(TABLE) - 100
    incomplete = TABLE.assign(a=TABLE.a.mask(TABLE.index == 0))
    assert model.transform(incomplete).isna().sum().tolist() == [1] * 4
    with pytest.raises(ValueError, match=r"transform.*marginalize"):
        model.predict(incomplete)


@pytest.mark.parametrize(("step", "message"), [(0.5, "continuous"), (1, "more than 10,000")])
def test_labels_that_are_no_classes(step, message):
    table, reads = counted(pd.DataFrame({"x": 0.0, "y": np.arange(12_000) * step}))
    with pytest.raises(ValueError, match=message):
        GMMClassifier().fit(table, "y")
    assert len(reads) <= 6


def test_nan_in_a_list_of_words_is_no_class():
    model = GMMClassifier(missing="skip").fit(TABLE, [np.nan, *WORDS[1:].tolist()])
    assert model.classes_.tolist() == ["ant", "cat", "owl"]
    with pytest.raises(ValueError, match="convert it"):
        model.score(TABLE, LABELS)


def test_a_class_of_prior_zero_is_never_predicted():
    X, y = blobs(sizes=(100, 100), centres=[[0], [1000]])
    model = GMMClassifier(priors=[0, 1]).fit(X, y)
    assert (model.predict(X) == 1).all()
    assert (model.predict_proba(X) == [0, 1]).all()
    assert (model.predict_log_proba(X) == [-np.inf, 0]).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_huge_units_change_nothing_beside_a_class_of_one_row():
    X, y = load_iris(return_X_y=True)
    y[0] = 7
    plain, huge = (GMMClassifier(random_state=0).fit(X * u, y).predict(X * u) for u in (1, 1e80))
    assert (huge == plain).all()
