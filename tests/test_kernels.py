"""The compiled kernels against plain NumPy and SciPy, over odd sizes and tile edges."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

from daskgmm._model.covariance import STRUCTURES
from daskgmm._model.density import Mixture
from daskgmm._model.survey import Columns
from daskgmm._types import Rows
from tests.helpers import TYPES, with_holes

EDGES = st.sampled_from([1, 2, 7, 8, 9, 31, 32, 33, 255, 256, 257, 513])


def random_mixture(rng, name, k, d):
    structure = STRUCTURES[name]
    roots = rng.normal(size=(1 if structure.shared else k, d, d))
    covariances = np.concatenate([structure.restrict(r @ r.T / d + np.eye(d)) for r in roots])
    mixture = Mixture.of(structure, rng.random(k) + 0.1, rng.normal(size=(k, d)), covariances)
    dense = covariances if structure.dense else covariances[:, :, None] * np.eye(d)
    return mixture, np.broadcast_to(dense, (k, d, d))


def in_layout(structure, scatters):
    if not structure.dense:
        return scatters.diagonal(axis1=1, axis2=2)
    return scatters.sum(axis=0, keepdims=True) if structure.shared else scatters


@pytest.mark.parametrize("name", TYPES)
@given(n=EDGES, d=st.integers(1, 13), k=st.integers(1, 6), order=st.sampled_from("CF"))
def test_sweep(name, n, d, k, order):
    rng = np.random.default_rng((n, d, k))
    mixture, covariances = random_mixture(rng, name, k, d)
    X, weights = np.asarray(2 * rng.normal(size=(n, d)), order=order), rng.random(n)
    X.flags.writeable = False
    components = map(multivariate_normal, mixture.means, covariances)
    joint = np.column_stack([each.logpdf(X) for each in components]) + np.log(mixture.weights)
    resp, centred = softmax(joint, axis=1) * weights[:, None], X[:, None] - mixture.means

    swept = mixture.density.evaluate(Rows(X, weights), moments=True, proba=True)

    assert_allclose(swept.log_density, logsumexp(joint, axis=1), rtol=1e-13)
    assert_allclose(swept.proba, resp, rtol=1e-11, atol=1e-200)
    assert (swept.labels == joint.argmax(axis=1)).all()
    assert_allclose(swept.log_likelihood, weights @ logsumexp(joint, axis=1), rtol=1e-13)
    assert_allclose(swept.doubt, -weights @ np.log(softmax(joint, axis=1).max(axis=1)), atol=1e-11)
    assert_allclose(swept.weight, resp.sum(axis=0), rtol=1e-12)
    assert_allclose(swept.first, np.einsum("nk,nkd->kd", resp, centred), atol=1e-10)
    scatters = np.einsum("nk,nkd,nke->kde", resp, centred, centred)
    assert_allclose(swept.second, in_layout(mixture.structure, scatters), atol=1e-10)


@pytest.mark.parametrize("name", TYPES)
@given(n=EDGES, d=st.integers(1, 7), k=st.integers(1, 3), share=st.sampled_from([0.05, 0.5]))
def test_sweep_with_holes(name, n, d, k, share):
    rng = np.random.default_rng((n, d, k))
    mixture, covariances = random_mixture(rng, name, k, d)
    X = with_holes(rng.normal(size=(n, d)), share)
    joint, entropy = np.zeros((n, k)), np.zeros((n, k))
    filled, doubts = np.repeat(X[:, None], k, axis=1), np.zeros((n, k, d, d))
    for row, j in np.ndindex(n, k):
        m, o, cov = np.isnan(X[row]), ~np.isnan(X[row]), covariances[j]
        gap, inverse = (X[row] - mixture.means[j])[o], np.linalg.inv(cov[o][:, o])
        joint[row, j] = (np.linalg.slogdet(inverse / (2 * np.pi))[1] - gap @ inverse @ gap) / 2
        filled[row, j, m] = mixture.means[j, m] + cov[m][:, o] @ inverse @ gap
        left = cov[m][:, m] - cov[m][:, o] @ inverse @ cov[o][:, m]
        doubts[row, j][np.ix_(m, m)] = left
        entropy[row, j] = np.linalg.slogdet(2 * np.pi * np.e * left)[1] / 2
    joint += np.log(mixture.weights)
    resp, centred = softmax(joint, axis=1), filled - mixture.means

    swept = mixture.density.evaluate(Rows(X, None, True), moments=True, proba=True, impute=True)

    assert_allclose(swept.log_density, logsumexp(joint, axis=1), atol=1e-11)
    assert_allclose(swept.proba, resp, atol=1e-11)
    assert_allclose(swept.hole_entropy, (resp * entropy).sum(axis=1), atol=1e-11)
    assert_allclose(swept.imputed, np.einsum("nk,nkd->nd", resp, filled), atol=1e-11)
    scatters = np.einsum("nk,nkde->kde", resp, doubts + centred[..., None] * centred[:, :, None])
    assert_allclose(swept.second, in_layout(mixture.structure, scatters), atol=1e-9)
    weighted = mixture.density.unit_free_score(Rows(X, rng.random(n) + 0.1, True))
    assert_allclose(weighted, swept.unit_free_score, atol=1e-11)


@given(n=EDGES, d=st.integers(13, 21), gap=st.sampled_from([2, 4, 50]), unit=st.integers(-30, 30))
def test_negligible_rows_change_no_sum(n, d, gap, unit):
    """Not even those of a component that has no row of its own, whatever the weights' unit."""
    rng = np.random.default_rng((n, d))
    means, covariances = gap * rng.normal(size=(6, d)), np.array([np.eye(d)] * 6)
    X, weights = rng.normal(means[rng.integers(5, size=n)]), 10.0 ** (unit + rng.normal(size=n))
    centred = X[:, None] - means
    resp = softmax(-0.5 * (centred**2).sum(axis=2), axis=1) * weights[:, None]
    density = Mixture.of(STRUCTURES["full"], np.ones(6), means, covariances).density

    swept = density.evaluate(Rows(X, weights), moments=True, proba=True)

    assert_allclose(swept.proba, resp, rtol=1e-10, atol=1e-170)
    for j in np.flatnonzero(resp.sum(axis=0) > 1e-150):
        shares = resp[:, j] / resp[:, j].sum()
        assert_allclose(swept.first[j] / swept.weight[j], shares @ centred[:, j], atol=1e-11)
        scatter = shares * centred[:, j].T @ centred[:, j]
        assert_allclose(swept.second[j] / swept.weight[j], scatter, atol=1e-10)


@pytest.mark.parametrize("name", TYPES)
def test_clusters_far_apart_keep_their_variance(name):
    structure, noise = STRUCTURES[name], np.random.default_rng(0).normal(size=(2, 500, 2))
    means = np.array([[0.0, 0.0], [1e8, 1e8]])
    unit = np.repeat(structure.restrict(np.eye(2)), 1 if structure.shared else 2, axis=0)
    density = Mixture.of(structure, np.ones(2), means, unit).density
    moments = density.e_step(Rows((noise + means[:, None]).reshape(-1, 2)))[0].moments.centred()
    scatters = np.array([500 * np.cov(part.T, bias=True) for part in noise])
    assert_allclose(moments.second, in_layout(structure, scatters), atol=1e-4)


@given(n=EDGES, cut=st.floats(0, 1))
def test_column_statistics_merge(n, cut):
    rng = np.random.default_rng(n)
    X, weights = 1e9 + rng.normal(size=(n + 1, 3)), rng.random(n + 1) + 0.1
    X[1:] = with_holes(X[1:], 0.2)
    rows, at = Rows(X, weights), int(cut * n)
    found = Columns.join([Columns.of(rows[:at]), Columns.of(rows[at:])])
    masked = np.ma.masked_invalid(X - 1e9)
    mean = np.ma.average(masked, axis=0, weights=weights)
    assert_allclose(found.mean - 1e9, mean, atol=1e-6)
    assert_allclose(found.variance, np.ma.average((masked - mean) ** 2, 0, weights), atol=1e-5)
    assert (found.low == np.nanmin(X, axis=0)).all()
    assert (found.high == np.nanmax(X, axis=0)).all()


def test_narrow_vectors_without_fused_multiply_add():
    """The generic target has the other vector size, and none of this processor's extensions."""
    command = [sys.executable, "-m", "pytest", "-n0", f"{__file__}::test_sweep"]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
