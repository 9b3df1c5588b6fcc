"""Small mixtures that share their steps must end as they would alone."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from benchmarks.data import blobs
from daskgmm._em.accelerate import Ascent, converge, finish_all
from daskgmm._em.m_step import MStep
from daskgmm._em.sharing import SampleFit, sharing_groups, statistics_of_folds
from daskgmm._model.registry import ModelType
from tests.fitting import surveyed
from tests.helpers import TYPES

X = blobs(sizes=(2500, 1500, 1000), centres=[[0, 0], [2.5, 0.5], [1, 3]])[0]
SEEDS = st.integers(0, 999)


def fit_of(rows, covariance_type, k):
    with surveyed(rows) as (_, summary):
        model = ModelType(covariance_type).for_rows(replace(summary, repeats=1), k)
        return SampleFit(MStep(model), summary.sample, k)


def random_start(fit, rng):
    resp = rng.dirichlet(np.full(fit.k, 0.3), len(fit.sample)).T * fit.sample.weights
    return fit.m_step.update_from(fit.sample.values, resp)


def assert_they_end_as_alone(fits, rng):
    starts = [random_start(fit, rng) for fit in fits]
    ascents = [Ascent(fit.evaluate(start), 0, 2) for fit, start in zip(fits, starts, strict=True)]
    for fit, start, end in zip(fits, starts, finish_all(fits, ascents), strict=True):
        alone = converge(fit.m_step, fit.sample, start, 0, 2)
        assert_allclose(end.objective, alone.objective, rtol=1e-9)
        assert_allclose(end.mixture.means, alone.mixture.means, rtol=1e-7, atol=1e-9)


@given(st.sampled_from(TYPES), st.integers(12, 200), SEEDS)
def test_on_the_same_rows(covariance_type, n, seed):
    rng = np.random.default_rng(seed)
    largest = fit_of(X[rng.choice(len(X), n, replace=False)], covariance_type, 4)
    fits = [largest._replace(k=k) for k in (2, 4, 1, 3)]
    assert len(list(sharing_groups(fits))) == (4 if covariance_type == "tied" else 1)
    assert_they_end_as_alone(fits, rng)


@given(st.sampled_from(["full", "diag", "spherical"]), st.integers(1, 2), SEEDS)
def test_on_rows_of_their_own_with_other_units_levels_and_heaps(covariance_type, d, seed):
    rng = np.random.default_rng(seed)
    changes = [lambda x: x, lambda x: 1e6 + 1e3 * x, np.round, lambda x: x.clip(min=0) / 1e4]
    tables = [change(X[rng.choice(len(X), rng.integers(30, 300)), :d]) for change in changes]
    fits = [fit_of(rows, covariance_type, k) for rows, k in zip(tables, (2, 3, 3, 2), strict=True)]
    assert len(list(sharing_groups(fits))) == 1
    assert_they_end_as_alone(fits, rng)


@given(st.sampled_from(TYPES), st.integers(1, 3), SEEDS)
def test_folds_get_the_statistics_of_their_own_rows(covariance_type, k, seed):
    rng = np.random.default_rng(seed)
    fit = fit_of(X[::50], covariance_type, k)
    mixture, kept = random_start(fit, rng), rng.choice([0, 0.5, 1], (3, 100))
    for shares, statistics in zip(kept, statistics_of_folds(fit, mixture, kept), strict=True):
        alone = fit._replace(sample=replace(fit.sample, weights=fit.sample.weights * shares))
        found, expected = map(fit.m_step.update, (statistics, alone.evaluate(mixture).statistics))
        assert_allclose(*(m.density.log_density(fit.sample.rows) for m in (found, expected)), 1e-9)
