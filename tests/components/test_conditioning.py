"""Conditioning on missing values: NumPy against the textbook, and the kernels against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from daskgmm._components.factor.normals import LowRank
from daskgmm._components.factor.parameters import Factors
from daskgmm._components.gaussian.covariance import COVARIANCE_STRUCTURES
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._components.normal.sweep import CompiledSweep
from daskgmm._kernels.compiled.job import Job
from daskgmm._kernels.levels import NO_LOOKUP, Lookup, padded
from daskgmm._types import Rows
from tests.kernels.kernel_truth import FORMS, Gaussians, in_layout

KINDS = [*FORMS, "factor"]


def random_normals(rng, kind, k, d, gap=1.0):
    """Our form of a random mixture, and the same with dense covariances."""
    dense = Gaussians.random(rng, "diag" if kind == "factor" else kind, k, d, gap)
    if kind == "factor":
        uniquenesses = in_layout("diag", dense.covariances).copy()
        loadings = rng.normal(size=(k, d // 4 + 1, d))
        dense.covariances += loadings.mT @ loadings
        return LowRank(Factors(dense.means, loadings, uniquenesses)), dense
    own = {"full": dense.covariances, "tied": dense.covariances[:1]}.get(kind)
    if own is None:
        own = in_layout(kind, dense.covariances)[:, : 1 if kind == "spherical" else d]
    return GaussianParameters.of(COVARIANCE_STRUCTURES[kind], dense.means, own).normals, dense


def with_missing(rng, X, pattern):
    """A share of the cells, or "columns" for the same ones in every row."""
    if pattern == "columns":
        return np.where(np.arange(X.shape[1]) % 3 == 0, np.nan, X)
    return np.where(rng.random(X.shape) < pattern, np.nan, X)


def textbook(mixture, x, unknown):
    """(k, d) means and (k, d, d) covariances given the known values, and their log densities."""
    known, covariances = np.flatnonzero(~unknown), mixture.covariances
    inverses = np.linalg.inv(covariances[:, known[:, None], known])
    slopes, gaps = covariances[:, :, known] @ inverses, (x - mixture.means)[:, known]
    squares = np.einsum("ka,kab,kb->k", gaps, inverses, gaps)
    log_density = (np.linalg.slogdet(inverses / (2 * np.pi))[1] - squares) / 2
    means = mixture.means + np.einsum("kda,ka->kd", slopes, gaps)
    return means, covariances - slopes @ covariances[:, known], log_density


SHAPES = {
    "d": st.sampled_from([1, 2, 5, 17]),
    "k": st.sampled_from([1, 3, 9]),
    "pattern": st.sampled_from([0.05, 0.3, 0.8, "columns"]),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(n=st.sampled_from([1, 7, 120]), **SHAPES)
def test_each_value_given_the_rest_of_its_row(kind, n, d, k, pattern):
    rng = np.random.default_rng((n, d, k))
    normals, dense = random_normals(rng, kind, k, d)
    X = with_missing(rng, dense.draw(rng, n), pattern)

    found, entropy = normals.condition(X), normals.complete(X.T).entropy

    means, sds = (np.broadcast_to(each, (k, d, n)) for each in (found.means, found.sds))
    for row in rng.permutation(n)[:4]:
        missing = np.isnan(X[row])
        _, covariances, log_density = textbook(dense, X[row], missing)
        volumes = np.linalg.slogdet(2 * np.pi * np.e * covariances[:, missing][:, :, missing])[1]
        assert_allclose(found.log_density[:, row], log_density, atol=1e-10)
        assert_allclose(entropy[:, row] + np.zeros(k), volumes / 2, atol=1e-10)
        for i in range(d):
            expected, covariances, _ = textbook(dense, X[row], missing | (np.arange(d) == i))
            assert_allclose(means[:, i, row], expected[:, i], atol=1e-10)
            assert_allclose(sds[:, i, row] ** 2, covariances[:, i, i], rtol=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_expected_statistics(kind):
    rng = np.random.default_rng(11)
    normals, dense = random_normals(rng, kind, 3, 6)
    rows = Rows(with_missing(rng, dense.draw(rng, 50), 0.3), rng.random(50), True)
    sweep = CompiledSweep(dense.log_weights, normals).in_numpy

    found = sweep.evaluate(rows, NO_LOOKUP, True, True, True, False)

    first, second = np.zeros((3, 6)), np.zeros((3, 6, 6))
    for x, resp in zip(rows.values, found.proba, strict=True):
        means, covariances, _ = textbook(dense, x, np.isnan(x))
        centred = means - dense.means
        first += resp[:, None] * centred
        second += resp[:, None, None] * (covariances + centred[:, :, None] * centred[:, None])
    assert_allclose(found.statistics.first, first, atol=1e-10)
    assert_allclose(found.statistics.second, in_layout(dense.name, second), atol=1e-10)
    if kind == "factor":
        probes = normals.own.loadings @ np.linalg.inv(dense.covariances)
        assert_allclose(found.statistics.cross, probes @ second, atol=1e-10)


def assert_paths_agree(sweep, rows, rng):
    k = len(sweep.offsets)
    codes = with_missing(rng, rng.integers(3, size=(len(rows), 1)), 0.1)
    log_proba = padded(np.log(rng.dirichlet(np.ones(3), k)))
    lookups = [Lookup.of(codes, log_proba, counted=True) for _ in range(2)]
    compiled, plain = (
        each.evaluate(rows, lookup, True, True, True, False)
        for each, lookup in zip((sweep, sweep.in_numpy), lookups, strict=True)
    )
    assert (compiled.labels == plain.labels).all()
    for name in "log_likelihood", "entropy", "log_density", "proba", "unit_offset":
        assert_allclose(getattr(compiled, name), getattr(plain, name), rtol=1e-10, atol=1e-8)
    for name, sums in vars(plain.statistics).items():
        if isinstance(sums, np.ndarray):
            assert_allclose(getattr(compiled.statistics, name), sums, rtol=1e-9, atol=1e-7)
    assert_allclose(*(lookup.tables.counts[:, :k] for lookup in lookups), atol=1e-8)
    assert (sweep.labels(rows) == sweep.in_numpy.labels(rows)).all()
    imputed = (each.expectations(rows, NO_LOOKUP) for each in (sweep, sweep.in_numpy))
    assert_allclose(*imputed, rtol=1e-9, atol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
@given(n=st.sampled_from([1, 33, 300]), gap=st.sampled_from([1, 5]), **SHAPES)
def test_the_kernels_agree_with_numpy(kind, n, d, k, pattern, gap):
    rng = np.random.default_rng((n, d, k))
    normals, dense = random_normals(rng, kind, k, d, gap)
    rows = Rows(with_missing(rng, dense.draw(rng, n), pattern), rng.random(n) + 0.1, True)
    assert_paths_agree(CompiledSweep(dense.log_weights, normals), rows, rng)


def test_factors_with_missing_values_are_screened(monkeypatch):
    """No more than a tenth of the pairs may pass the screen and then be dropped."""
    rng, n, k, screened, real = np.random.default_rng(12), 200, 30, [], Job.run
    means, loadings = rng.normal(0, 6, (k, 60)), rng.normal(size=(k, 3, 60))
    labels, uniquenesses = rng.integers(k, size=n), rng.uniform(0.5, 1, (k, 60))
    common = np.einsum("nq,nqd->nd", rng.normal(size=(n, 3)), loadings[labels])
    X = rng.normal(means[labels] + common)
    X[np.arange(n), rng.integers(60, size=n)] = np.nan

    def strict(job, sweep, model, screen, batch, limits, first_row):
        stop, kept = real(job, sweep, model, screen, batch, limits._replace(most_wasted=k / 10), 0)
        screened.append(stop if len(screen.gains) else 0)
        return stop, kept

    monkeypatch.setattr(Job, "run", strict)
    sweep = CompiledSweep(np.zeros(k), LowRank(Factors(means, loadings, uniquenesses)))
    assert_paths_agree(sweep, Rows(with_missing(rng, X, 0.1), None, True), rng)
    assert set(screened) == {n}


@pytest.mark.parametrize("kind", ["full", "diag", "factor"])
def test_units_change_no_conditional_distribution(kind):
    rng = np.random.default_rng(13)
    normals, dense = random_normals(rng, kind, 3, 8)
    X, units = with_missing(rng, dense.draw(rng, 200), 0.4), 10.0 ** rng.uniform(-40, 40, 8)
    if kind == "factor":
        own = normals.own
        scaled = LowRank(
            Factors(own.means * units, own.loadings * units, own.uniquenesses * units**2)
        )
    else:
        covariances = in_layout(kind, dense.covariances * np.outer(units, units))
        scaled = GaussianParameters.of(normals.structure, dense.means * units, covariances).normals
    plain, found = normals.condition(X), scaled.condition(X * units)
    assert_allclose(found.means / units[:, None], plain.means, atol=1e-10)
    assert_allclose(found.sds / units[:, None], plain.sds, rtol=1e-10)
