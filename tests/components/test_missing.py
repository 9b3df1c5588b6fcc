"""`missing="marginalize"` and `impute`."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import daskgmm
from benchmarks.data import blobs
from daskgmm import GaussianMixture, GMMOutlierDetector
from tests.helpers import TYPES, assert_same_fit, chunked, matrices, textbook, with_holes

CENTRES = np.array([[0.0, 0, 0], [6, 6, -6], [12, -6, 6]])
MIXING = np.array([[1, 0.8, 0.3], [0, 0.6, 0.4], [0, 0, 0.8]])
NOISE, LABELS = blobs(0, (5000, 3000, 2000), np.zeros((3, 3)))
X = CENTRES[LABELS] + NOISE @ MIXING
HOLED = with_holes(X, 0.3)


def fit(rows, k=3, **options):
    return GaussianMixture(k, missing="marginalize", random_state=0, **options).fit(rows)


@pytest.mark.parametrize("covariance_type", TYPES)
def test_scores_are_marginal_densities(covariance_type):
    model = fit(chunked(HOLED, 3000), covariance_type=covariance_type)
    for row, score in zip(HOLED[:40], model.score_samples(HOLED[:40]), strict=True):
        if (seen := ~np.isnan(row)).any():
            parts = zip(model.means_[:, seen], matrices(model)[:, seen][:, :, seen], strict=True)
            logs = [multivariate_normal(*part).logpdf(row[seen]) for part in parts]
            assert_allclose(score, logsumexp(logs, b=model.weights_), rtol=1e-10)
    assert_allclose(model.predict_proba([[np.nan] * 3])[0], model.weights_)


@pytest.mark.parametrize("covariance_type", TYPES)
def test_the_likelihood_never_falls(covariance_type):
    options = textbook(X, 3, covariance_type, accelerate=False, missing="marginalize", reg_covar=0)
    assert (np.diff(GaussianMixture(**options).fit(HOLED).lower_bounds_) > 0).all()


def test_complete_rows_are_unaffected():
    assert_same_fit(fit(X), GaussianMixture(3, random_state=0).fit(X), 0)


@pytest.mark.parametrize("holes", ["anywhere", "by another column"])
def test_true_parameters_are_recovered(holes):
    rows = (
        HOLED
        if holes == "anywhere"
        else np.where(np.outer(NOISE[:, 0] > 0.3, [0, 1, 0]), np.nan, X)
    )
    model = fit(rows)
    assert_allclose(model.weights_, [0.5, 0.3, 0.2], atol=0.01)
    assert_allclose(model.means_, CENTRES, atol=0.08)
    assert_allclose(model.covariances_, [MIXING.T @ MIXING] * 3, atol=0.12)


def test_no_row_is_complete():
    centres = np.random.default_rng(0).normal(size=(4, 30)) * 1.5
    rows, labels = blobs(0, (600,) * 4, centres)
    model = fit(with_holes(rows, 0.4), 4)
    assert len(set(zip(model.predict(rows), labels, strict=True))) == 4
    assert np.linalg.eigvalsh(model.covariances_).min() > 0.2  # the start has flattened none


@pytest.mark.parametrize(
    "model",
    [
        daskgmm.BayesianGaussianMixture(6),
        daskgmm.GaussianMixtureSearch((2, 3, 4), covariance_type="tied"),
        daskgmm.GMMClassifier(),
    ],
)
def test_other_estimators(model):
    model.set_params(missing="marginalize", random_state=0).fit(chunked(HOLED, 3000), LABELS)
    assert len(set(zip(model.predict(X), LABELS, strict=True))) == 3


@pytest.mark.parametrize("n_components", [None, 3])
def test_holes_do_not_decide_a_detectors_flags(n_components):
    model = GMMOutlierDetector(n_components, threshold=0.9, missing="marginalize", random_state=0)
    flags = [model.fit_predict(HOLED[:6000] * unit) < 0 for unit in (1, [1e6, 1e-6, 1e3])]
    assert (flags[0] == flags[1]).all()
    assert 0.03 < flags[0][np.isnan(HOLED[:6000]).any(axis=1)].mean() < 0.15
    with pytest.warns(UserWarning, match="contamination=0.01"):
        assert model.set_threshold(0.01, HOLED).predict([[np.nan] * 3])[0] == 1


def test_impute_touches_only_holes():
    table = pd.DataFrame(HOLED, columns=list("abc")).assign(other=np.nan, note="x")
    table = table.astype({"b": "Float64", "c": "float32"})
    lazy = dd.from_pandas(table, npartitions=3)
    filled = fit(table, columns=list("abc")).impute(lazy).compute()
    assert (filled.dtypes == lazy.dtypes).all()
    assert filled.isna().sum().tolist() == [0, 0, 0, len(X), 0]
    pd.testing.assert_frame_equal(filled.mask(table.isna()), lazy.compute())


def test_impute_is_regression():
    model = GaussianMixture().fit(X)
    design = np.c_[X[:, :2], np.ones(len(X))]
    expected = design @ np.linalg.lstsq(design, X[:, 2])[0]
    assert_allclose(model.impute(chunked(X * [1, 1, np.nan]))[:, 2], expected, atol=1e-6)


def test_a_column_without_values_cannot_be_fitted():
    with pytest.raises(ValueError, match="'b' has no values"):
        fit(pd.DataFrame({"a": X[:, 0], "b": None}))


@pytest.mark.parametrize("method", ["quantile", "stddev"])
def test_empty_rows_do_not_move_the_cut(method):
    rows = np.r_[X[:500], np.full((500, 3), np.nan)]
    model = GMMOutlierDetector(3, method=method, missing="marginalize", random_state=0)
    if method == "quantile":
        assert (model.set_params(threshold=0.7).fit_predict(rows)[:500] < 0).sum() == 300
    else:
        assert_allclose(model.fit(rows).offset_, model.fit(X[:500]).offset_, rtol=1e-3)


def test_a_detectors_quantile_with_holes_and_weights():
    rows, weights = HOLED[:3000], np.arange(3000) % 5 + 1
    model = GMMOutlierDetector(3, threshold=0.9, missing="marginalize", random_state=0)
    flagged = model.fit_predict(rows, sample_weight=weights) < 0
    assert 900 - 5 < weights[flagged].sum() <= 900


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
def test_many_rows_in_memory_are_filled_in_pieces_with_draws_of_their_own(container):
    model, many = fit(HOLED), container(np.tile(HOLED, (16, 1)))
    assert_allclose(model.impute(many), np.tile(model.impute(HOLED), (16, 1)), 1e-13, atol=1e-15)
    drawn = np.asarray(model.impute(many, draw=True))
    in_holes = drawn[np.isnan(np.asarray(many))]
    assert len(np.unique(in_holes)) == len(in_holes)
    with dask.config.set(num_workers=1):
        assert (np.asarray(model.impute(many, draw=True)) == drawn).all()


@pytest.mark.parametrize("kind", [GaussianMixture, GMMOutlierDetector])
def test_mostly_empty_rows_are_named(kind):
    rows = np.r_[X[:3000], np.full((7000, 3), np.nan)]
    with pytest.warns(UserWarning, match="70% of the rows have no value"):
        kind(3, missing="marginalize", random_state=0).fit(rows)


def test_masked_integers_are_filled_with_fractions():
    masked = np.ma.array(X.round().astype(int), mask=np.isnan(HOLED))
    model = fit(HOLED)
    assert_allclose(model.impute(da.from_array(masked, (3000, 3))).compute(), model.impute(masked))
