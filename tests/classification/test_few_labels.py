import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from scipy.stats import multivariate_normal

import daskgmm
from benchmarks.data import blobs
from benchmarks.few_labels import SETS, hidden
from daskgmm import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, GMMClassifier
from tests.helpers import chunked

X, Y = blobs(sizes=(900, 400, 200), centres=[[0, 0, 0], [7, 1, 0], [2, 8, 3]])
FEW = hidden(Y, 3, 0)


def semi(*arguments, **options):
    return GMMClassifier(*arguments, semi_supervised=True, random_state=0, **options)


def test_five_labels_a_class():
    accuracies = []
    for X, y in (load(return_X_y=True) for load in SETS.values()):
        for few in (hidden(y, 5, seed) for seed in range(4)):
            accuracies.append((semi().fit(X, few).predict(X) == y)[few < 0].mean())
    assert np.mean(accuracies) >= 0.95


def test_it_ends_where_textbook_em_does():
    X, y = blobs(sizes=(1400, 600), centres=[[0, 0], [3, 1]])
    few, weights = hidden(y, 30, 0), np.random.default_rng(0).integers(1, 4, len(y))
    few[np.flatnonzero(few == 0)[:3]] = 1  # wrong labels stay in their class too
    shares = np.eye(2)[y]
    for _ in range(300):
        shares[few >= 0] = np.eye(2)[few[few >= 0]]
        own = shares.T * weights
        means, priors = own @ X / own.sum(axis=1)[:, None], own.sum(axis=1) / weights.sum()
        covariances = [np.cov(X.T, aweights=w, bias=True) for w in own]
        scores = [multivariate_normal(*p).logpdf(X) for p in zip(means, covariances, strict=True)]
        shares = softmax(np.transpose(scores) + np.log(priors), axis=1)
    model = semi().fit(chunked(X, 300), few, sample_weight=weights)
    assert_allclose(model.priors_, priors, atol=0.002)
    assert_allclose([gmm.means_[0] for gmm in model.gmms_.values()], means, atol=0.01)
    assert_allclose([gmm.covariances_[0] for gmm in model.gmms_.values()], covariances, atol=0.01)
    assert_allclose(model.summary().rows.sum(), weights.sum())


@pytest.mark.parametrize(
    "options",
    [
        *({"covariance_type": kind} for kind in ("tied", "diag", "spherical", "VEV", "factor")),
        {"n_components": {0: 2}},
        {"mixture": GaussianMixture(noise=True)},
        {"mixture": GaussianMixture(reg_covar=1e-6)},
        {"mixture": GaussianMixtureSearch(range(1, 4))},
        {"mixture": BayesianGaussianMixture(2)},
    ],
    ids=str,
)
def test_every_template(options):
    model = semi(**options).fit(X, FEW)
    assert model.score(X, Y) > 0.99
    assert_allclose(model.priors_, np.bincount(Y) / len(Y), atol=0.01)


@pytest.mark.parametrize("options", [{"n_components": 2}, {"mixture": BayesianGaussianMixture(3)}])
@pytest.mark.parametrize("seed", range(3))
def test_classes_of_two_clusters_each(options, seed):
    X, cluster = blobs(seed, (300,) * 4, [[0, 0], [9, 0], [9, 9], [0, 9]])
    few = hidden(cluster, 2, seed)
    assert semi(**options).fit(X, np.where(few < 0, -1, few % 2)).score(X, cluster % 2) > 0.99


def test_labels_in_one_partition_of_many_rows():
    X, y = blobs(sizes=(280_000, 100_000, 20_000), centres=[[0, 0], [4, 0], [0, 4]])
    few = np.where(np.arange(len(y)) < 100, y, -1)
    model = semi().fit(chunked(X, 50_000), chunked(few, 50_000))
    assert_allclose(model.priors_, [0.7, 0.25, 0.05], atol=0.003)
    assert model.score(X, y) > GMMClassifier().fit(X, y).score(X, y) - 0.001
    assert model.n_passes_ <= 4


@pytest.mark.parametrize("scale", [1e-6, 1e3])
def test_the_scale_of_the_weights_changes_no_class(scale):
    model = semi().fit(X, FEW, sample_weight=np.full(len(X), scale))
    assert model.score(X, Y) > 0.99


@pytest.mark.parametrize("missing", ["skip", "marginalize"])
def test_holes(missing):
    incomplete = np.where(
        (np.random.default_rng(0).random(X.shape) < 0.1) & (FEW < 0)[:, None], np.nan, X
    )
    model = semi(missing=missing).fit(incomplete, np.where(FEW < 0, np.nan, FEW))
    assert model.score(X, Y) > 0.99
    used = len(X) if missing == "marginalize" else np.isfinite(incomplete).all(axis=1).sum()
    assert_allclose(model.summary().rows.sum(), used)


def test_a_column_that_no_labelled_row_has():
    incomplete = np.where(np.outer(FEW >= 0, [False, False, True]), np.nan, X)
    assert semi(missing="marginalize").fit(incomplete, FEW).score(X, Y) > 0.99


@pytest.mark.parametrize("dtype", ["str", "category", "Int64", "boolean"])
def test_missing_labels_of_any_type(dtype, tmp_path):
    truth = pd.Series(Y == 0 if dtype == "boolean" else Y).astype(dtype)
    table = pd.DataFrame(X, columns=list("abc")).assign(y=truth.mask(FEW < 0))
    lazy = dd.from_pandas(table, npartitions=5)
    semi().fit(lazy, "y").save(tmp_path / "model")
    model = daskgmm.load(tmp_path / "model")
    assert model.semi_supervised
    assert model.classes_.tolist() == sorted(truth.unique())
    assert (model.predict(lazy).compute() == truth).mean() > 0.98
    assert model.score(lazy, "y") == 1


def test_minus_one_and_missing_together():
    few = np.where((FEW < 0) & (np.arange(len(X)) % 2 == 0), np.nan, FEW)
    model = semi().fit(X, few)
    assert_allclose(model.priors_, semi().fit(X, FEW).priors_, atol=1e-4)
    assert model.score(X, few) == 1


def test_minus_one_is_a_class_among_negative_labels():
    model = semi().fit(X, Y - 2)
    assert model.classes_.tolist() == [-2, -1, 0]
    assert_array_equal(model.predict_proba(X), GMMClassifier().fit(X, Y - 2).predict_proba(X))


@pytest.mark.filterwarnings("ignore:.*holds only")  # each class has a component to spare
def test_schedulers_agree():
    found = []
    for scheduler in ("sync", "threads"):
        with dask.config.set(scheduler=scheduler):
            found.append(semi(2).fit(chunked(X, 200), FEW).predict_proba(X))
    assert_array_equal(*found)


@pytest.mark.parametrize("none", [-1, np.nan])
def test_no_labelled_row(none):
    with pytest.raises(ValueError, match="No row has a label"):
        semi().fit(X, np.full(len(X), none))


def test_a_large_class_minus_one_names_the_option():
    with pytest.warns(UserWarning, match="Class -1 holds 98%.*semi_supervised=True"):
        assert GMMClassifier().fit(X, hidden(Y, 10, 0)).classes_.tolist() == [-1, 0, 1, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [[-1, 1, 1], [0, 1, -1]])
def test_a_real_class_minus_one_is_quiet(labels):
    assert GMMClassifier().fit(X, np.take(labels, Y)).classes_[0] == -1


def test_unlabelled_rows_are_left_where_the_classes_are_no_clusters():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 2)) + rng.choice([[0, 0], [10, 0]], 6000)
    y = (X[:, 1] + (X[:, 0] - 5) / 8 > 0).astype(int)
    with pytest.warns(UserWarning, match="Only the labelled rows are fitted"):
        model = GMMClassifier(semi_supervised=True).fit(X, np.where(np.arange(6000) < 200, y, -1))
    assert model.score(X, y) > 0.93


def test_minus_one_beside_one_alone_is_a_class():
    rows, signs = X[Y < 2], 2 * Y[Y < 2] - 1
    model = semi().fit(rows, np.where(np.arange(len(rows)) % 50 == 0, signs, np.nan))
    assert (model.predict(rows) == signs).mean() > 0.99
    assert model.score(rows, signs) == (model.predict(rows) == signs).mean()


def test_minus_one_beside_text_in_a_dask_frame():
    words = np.array(["owl", "cat", "ant"], object)[Y]
    table = pd.DataFrame(X, columns=[*"abc"]).assign(y=np.where(FEW < 0, -1, words))
    model = semi().fit(dd.from_pandas(table, npartitions=2), "y")
    assert model.classes_.tolist() == ["ant", "cat", "owl"]
    assert model.score(table, words) > 0.99
