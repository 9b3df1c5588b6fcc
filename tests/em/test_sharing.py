"""Small mixtures that share their steps must end as they would alone."""

from dataclasses import replace

import numpy as np
import pytest
import sklearn.mixture
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from benchmarks.data import blobs
from daskgmm._em.accelerate import Ascent, converge, finish_all
from daskgmm._em.fit import fit_many
from daskgmm._em.m_step import MStep
from daskgmm._em.sharing import SampleFit, refitted, sharing_groups, statistics_of_folds
from daskgmm._model.codec import to_attributes
from daskgmm._model.registry import ModelType
from tests.fitting import spec_of, surveyed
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


@pytest.mark.parametrize("covariance_type", TYPES)
def test_refits_on_a_fold_equal_scikit_learns_steps(covariance_type):
    with surveyed(X[::25]) as (table, summary):
        model = ModelType(covariance_type).for_rows(summary, 4, reg_covar=1e-3)
        specs = [spec_of(summary, model, [k], max_iter=2, accelerate=False) for k in (1, 2, 2, 4)]
        results, fold = fit_many(table, specs), summary.sample[::2]
    for result, found in zip(results, refitted(results, fold, 3), strict=True):
        start = to_attributes(result.mixture)
        given = {f"{name}_init": start[f"{name}_"] for name in ("weights", "means", "precisions")}
        options = {"covariance_type": covariance_type, "reg_covar": 1e-3, "max_iter": 3, "tol": 0}
        with pytest.warns(UserWarning, match="converge"):
            truth = sklearn.mixture.GaussianMixture(found.k, **options, **given).fit(fold.values)
        assert_allclose(found.means, truth.means_, rtol=1e-8)
