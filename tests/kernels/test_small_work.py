"""The helpers that small work reaches, against closed forms. None of them may need Numba."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import entr

from daskgmm import GaussianMixture
from daskgmm._kernels.cholesky import factorize
from daskgmm._kernels.columns import add_power_sums, describe
from daskgmm._kernels.merging import add_overlaps
from daskgmm._kernels.projection import project
from tests.helpers import with_holes
from tests.kernels.kernel_truth import Gaussians

IMPORT_ALL = """
import importlib, pkgutil, sys
from daskgmm import _kernels
for module in pkgutil.iter_modules(_kernels.__path__, "daskgmm._kernels."):
    importlib.import_module(module.name)
print({"numba", "llvmlite"} & sys.modules.keys())
"""


def test_importing_the_package_leaves_numba_alone():
    done = subprocess.run([sys.executable, "-c", IMPORT_ALL], capture_output=True, text=True)
    assert done.stdout.strip() == "set()", done.stderr


SERVE = """
import sys
import numpy as np
from daskgmm import GaussianMixture
rng = np.random.default_rng(4)
X = rng.normal(size=(300, 5)) + 4 * rng.integers(2, size=(300, 1))
X[rng.random(X.shape) < 0.1] = np.nan
for kind in "full", "tied", "diag", "factor":
    model = GaussianMixture(2, covariance_type=kind, missing="marginalize", random_state=0).fit(X)
    model.predict(X), model.predict_proba(X[:1]), model.impute(X), model.explain(X)
    model.predict_column(X, 0, quantiles=[0.1, 0.9])
print({"numba", "llvmlite"} & sys.modules.keys())
"""


def test_a_small_table_with_missing_values_needs_no_kernel():
    done = subprocess.run([sys.executable, "-c", SERVE], capture_output=True, text=True)
    assert done.stdout.strip() == "set()", done.stderr


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical", "factor"])
def test_a_row_scores_the_same_among_few_rows_and_among_many(kind):
    rng = np.random.default_rng(5)
    X = Gaussians.random(rng, "full", 4, 6).draw(rng, 5000)
    model = GaussianMixture(4, covariance_type=kind, missing="marginalize", random_state=0).fit(
        X[:200]
    )
    X = with_holes(X, 0.2)

    def quantiles(rows):
        return np.asarray(model.predict_column(rows, 1, quantiles=[1e-9, 0.5, 0.99]))

    def surprises(rows):
        return model.explain(rows).select_dtypes(float).to_numpy()

    scores = model.predict, model.predict_proba, model.score_samples
    for method in *scores, model.impute, quantiles, surprises:
        many = method(X)
        assert_allclose(method(X[:40]), many[:40], atol=1e-9)
        assert_allclose([method(x[None])[0] for x in X[:5]], many[:5], atol=1e-9)


def described(X, weights):
    table = np.zeros((5, X.shape[1]))
    table[3], table[4] = np.inf, -np.inf
    describe(X, weights, table)
    return table


@pytest.mark.parametrize("n", [1, 700, 3000])
def test_power_sums(n):
    X = np.random.default_rng(n).normal(100, size=(n, 130)).astype(np.float32)
    wide, found = X.astype(float), np.zeros((3, 2, 130))
    for values, sums in zip((X, wide, np.asfortranarray(X)), found, strict=True):
        add_power_sums(values, sums)
    assert_allclose(found[0], [wide.sum(axis=0), (wide**2).sum(axis=0)], rtol=1e-13)
    assert (found == found[0]).all()


@pytest.mark.parametrize("d", [1, 130])
@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("weighted", [False, True])
def test_describe(d, share, weighted):
    rng = np.random.default_rng(d)
    X = with_holes(rng.normal(100, size=(3000, d)), share).astype(np.float32)
    wide, weights = X.astype(float), rng.random(3000) if weighted else np.empty(0)
    masses = ~np.isnan(X) * (weights[:, None] if weighted else 1.0)
    mean = np.nansum(masses * wide, axis=0) / masses.sum(axis=0)
    scatter = np.nansum(masses * (wide - mean) ** 2, axis=0)
    expected = [masses.sum(axis=0), mean, scatter, np.nanmin(X, axis=0), np.nanmax(X, axis=0)]
    assert_allclose(described(X, weights), expected, rtol=1e-12)
    assert (described(X, weights) == described(np.asfortranarray(wide), weights)).all()


@pytest.mark.parametrize("n", [7, 50_000])
def test_constant_empty_and_late_columns_are_described_exactly(n):
    X = np.full((n, 3), np.nan)
    X[:, 0], X[-2:, 2] = 0.1, (1e9 - 1, 1e9 + 1)
    expected = [[n, 0.1, 0, 0.1, 0.1], [0, 0, 0, np.inf, -np.inf], [2, 1e9, 2, *X[-2:, 2]]]
    assert (expected == described(X, np.empty(0)).T).all()


def test_equal_rows_have_equal_projections():
    rng = np.random.default_rng(1)
    rows, (origin, slopes) = with_holes(rng.normal(size=(5, 200)), 0.1), rng.random((2, 200))
    chosen, keys = np.arange(1025) % 5, np.empty(1025)
    project(rows[chosen], origin, slopes, keys)
    terms = np.where(np.isnan(rows), np.sqrt(np.arange(200) + 2), (rows - origin) * slopes)
    assert_allclose(keys[:5], terms.sum(axis=1), rtol=1e-12)
    assert (keys == keys[chosen]).all()


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_overlaps(share):
    rng = np.random.default_rng(2)
    resp = rng.random((40, 6)) * (rng.random((40, 6)) < share)
    rows, components = resp.nonzero()
    found, expected = np.zeros((2, 6, 6))
    add_overlaps(rows, components, resp[rows, components], found)
    for a, b in itertools.combinations(range(6), 2):
        expected[a, b] = (entr(resp[:, a]) + entr(resp[:, b]) - entr(resp[:, a] + resp[:, b])).sum()
    assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("k", [3, 60])
@pytest.mark.parametrize("d", [1, 2, 3, 8, 30, 70])
def test_factorize(k, d):
    mixture = Gaussians.random(np.random.default_rng(d), "full", k, d)
    assert_allclose(factorize(mixture.covariances), mixture.arguments()[3], atol=1e-13)
    assert not np.tril(factorize(np.asfortranarray(mixture.covariances)), -1).any()
    for cell in (0, -1), (-1, -1):
        for value in -100, np.nan, np.inf:
            spoilt = mixture.covariances.copy()
            spoilt[1][cell] = spoilt[1].T[cell] = value
            with pytest.raises(np.linalg.LinAlgError, match="matrix 1 is not"):
                factorize(spoilt)
