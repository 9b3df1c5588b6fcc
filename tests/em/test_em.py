"""The fitting core, with no estimator above it."""

from dataclasses import FrozenInstanceError
from functools import partial
from itertools import combinations

import numpy as np
import pytest
import sklearn.mixture
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.sparse import csr_array

from benchmarks.data import blobs
from daskgmm import GaussianMixture
from daskgmm._em.accelerate import Ascent, control_variate_step, converge
from daskgmm._em.fit import fit_many
from daskgmm._em.iterate import evaluate, plain_steps
from daskgmm._em.m_step import MStep
from daskgmm._em.merging import Merges, merge_down, merged
from daskgmm._model.codec import to_attributes
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._summaries.columns import Columns
from daskgmm._summaries.sample import Sample
from daskgmm._types import Rows
from tests.fitting import spec_of, surveyed
from tests.helpers import TYPES, chunked, counted, frame, with_holes


def plain(covariance_type):
    return Model((ModelType(covariance_type).component(2),))


FULL = plain("full")
OVERLAPPING = {"sizes": (2500, 1500, 1000), "centres": [[0, 0], [2.5, 0.5], [1, 3]]}
X, LABELS = blobs(**OVERLAPPING)


def sample_of(rows, weight=None):
    sample = Sample(rows, np.ones(len(rows)), np.ones(len(rows)))
    return sample.weighing(weight or len(rows))


def by_label(model, rows, labels):
    """The statistics of a partition."""
    return model.statistics(rows, csr_array(np.eye(labels.max() + 1)[labels].T))


def attributes(mixture):
    return to_attributes(mixture)


def assert_same_mixture(mixture, expected, tolerance):
    for name in "weights_", "means_", "covariances_":
        assert_allclose(attributes(mixture)[name], expected[name], tolerance, tolerance, name)


def optimum(start, rows):
    """Where scikit-learn's EM ends from this start."""
    own = attributes(start)
    given = {f"{name}_init": own[f"{name}_"] for name in ("weights", "means", "precisions")}
    options = {"tol": 1e-12, "reg_covar": 0, "max_iter": 5000, "init_params": "random"}
    model = sklearn.mixture.GaussianMixture(start.k, covariance_type=start.model.name)
    return model.set_params(**given, **options).fit(rows)


def moments(rows, weights, covariance_type):
    """The mixture that (k, n) weights give, by NumPy."""
    sizes = weights.sum(axis=1)
    full = np.array([np.cov(rows.T, aweights=each, bias=True) for each in weights])
    variances = full.diagonal(axis1=1, axis2=2)
    covariances = {
        "full": full,
        "tied": np.average(full, axis=0, weights=sizes),
        "diag": variances,
        "spherical": variances.mean(axis=1),
    }
    return {
        "weights_": sizes / sizes.sum(),
        "means_": weights @ rows / sizes[:, None],
        "covariances_": covariances[covariance_type],
    }


def fits(*wanted):
    """The results for some (covariance type, k) of one call, and the partitions that it read."""
    rows, reads = counted(frame(**OVERLAPPING)[0], 3)
    with surveyed(rows, 1000) as (table, summary):
        specs = [spec_of(summary, ModelType(name), [k], tol=1e-6) for name, k in wanted]
        return fit_many(table, specs), reads


def test_specs_share_scans_and_end_as_they_would_alone():
    wanted = ("full", 3), ("diag", 2), ("tied", 1)
    together, reads = fits(*wanted)
    iterations = [len(result.lower_bounds) for result in together]
    assert len(set(iterations)) > 1
    assert {result.n_passes for result in together} == {1 + max(iterations)}
    assert len(reads) == 3 * (1 + max(iterations))
    for one, result in zip(wanted, together, strict=True):
        (alone,), _ = fits(one)
        assert (result.mixture.model.name, result.mixture.k) == one
        assert result.lower_bounds == alone.lower_bounds
        assert_same_mixture(result.mixture, attributes(alone.mixture), 0)


def test_a_result_is_frozen_and_its_spec_can_be_used_again():
    with surveyed(chunked(X, 2000), 1000) as (table, summary):
        spec = spec_of(summary, ModelType("full"), [3])
        (first,), (again,) = fit_many(table, [spec]), fit_many(table, [spec])
    assert first.mixture is not again.mixture
    assert first.lower_bounds == again.lower_bounds
    assert isinstance(first.lower_bounds, tuple)
    for value, field in [
        (spec, "tol"),
        (first, "converged"),
        (first.mixture, "sizes"),
        (first.mixture.numeric, "means"),
        (first.statistics, "weight"),
    ]:
        with pytest.raises(FrozenInstanceError):
            setattr(value, field, None)


def test_a_results_figures_are_those_of_its_mixture_on_all_rows():
    (result,), _ = fits(("full", 3))
    own = attributes(result.mixture)
    parts = zip(own["weights_"], own["means_"], own["covariances_"], strict=True)
    joint = np.array([w * stats.multivariate_normal(m, c).pdf(X) for w, m, c in parts])
    assert result.converged and not result.summary.complete
    assert_allclose(result.lower_bounds[-1], np.log(joint.sum(axis=0)).mean(), rtol=1e-12)
    assert_allclose(result.statistics.weight, (joint / joint.sum(axis=0)).sum(axis=1), rtol=1e-10)


@given(st.sampled_from(TYPES), st.integers(2, 4), st.integers(0, 999))
def test_momentum_never_lowers_the_objective(covariance_type, k, seed):
    m_step, sample = MStep(plain(covariance_type)), sample_of(X[:1000])
    resp = np.random.default_rng(seed).dirichlet(np.ones(k), len(sample)).T
    start = m_step.update_from(sample.values, resp)
    path = [converge(m_step, sample, start, 0, steps) for steps in range(0, 25, 3)]
    objectives = [point.objective for point in path]
    assert np.diff(objectives).min() > -1e-12
    assert objectives[-1] == evaluate(m_step, sample, path[-1].mixture).objective > objectives[0]


@pytest.mark.parametrize("covariance_type", TYPES)
def test_momentum_reaches_the_optimum_of_em_sooner(covariance_type):
    m_step, sample = MStep(plain(covariance_type)), sample_of(X[:1500])
    start = m_step.update(by_label(m_step.model, X, np.digitize(X @ [1, 2], [1, 5])))
    truth = optimum(start, sample.values)
    assert_same_mixture(converge(m_step, sample, start, 1e-13, 300).mixture, vars(truth), 1e-4)
    slow = evaluate(m_step, sample, plain_steps(m_step, sample, start, 24))
    fast = converge(m_step, sample, start, 0, 24)
    assert truth.lower_bound_ - fast.objective < (truth.lower_bound_ - slow.objective) / 2


def test_no_momentum_is_wasted_while_the_prior_lowers_the_likelihood():
    """The maximum-likelihood fit of a few rows is likelier than any that the prior allows."""
    rows, labels = blobs(3, (20, 20), [[0] * 5, [1.5] * 5])
    with surveyed(rows) as (_, summary):
        m_step = MStep(ModelType("full").for_rows(summary, 2))
    sample, unregularized = sample_of(rows), MStep(Model(m_step.model.components))
    start = unregularized.update_from(rows, np.eye(2)[labels].T)
    likeliest = converge(unregularized, sample, start, 1e-9, 100).mixture
    e_step = partial(evaluate, m_step, sample)
    ascent = Ascent(e_step(likeliest), 1e-9, 100)
    for _ in range(5):
        before = ascent.point.objective
        ascent.step(m_step, e_step)
        assert ascent.point.objective < before  # a step that is taken back would leave it the same
    end = ascent.finish(m_step, e_step).mixture
    assert_allclose(end.means, plain_steps(m_step, sample, likeliest, 200).means, atol=1e-5)


def test_a_table_that_its_sample_holds_needs_no_further_pass():
    in_memory, lazy = (
        GaussianMixture(3, random_state=1).fit(rows) for rows in (X, chunked(X, 700))
    )
    assert (in_memory.n_passes_, lazy.n_passes_) == (1, 2)
    for model in in_memory, lazy:
        assert model.converged_
        assert_allclose(model.lower_bound_, model.score(X), rtol=1e-12)


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_the_control_variates_fixed_point_is_the_optimum_for_all_rows(covariance_type):
    m_step = MStep(plain(covariance_type))
    rows, labels = blobs(0, (3000, 2000), [[0, 0], [2.5, 1]])
    everything, few = sample_of(rows), sample_of(rows[:1000], len(rows))
    start = m_step.update(by_label(m_step.model, rows, labels))
    truth = optimum(start, rows)
    mixture = converge(m_step, few, start, 1e-12, 300).mixture
    assert abs(mixture.means - truth.means_).max() > 0.03  # the sample's own optimum is another
    for _ in range(12):
        scanned = evaluate(m_step, everything, mixture)
        predicted = control_variate_step(m_step, few, scanned, 1.0, 1e-14, 90)
        mixture = predicted.mixture
    assert_same_mixture(mixture, vars(truth), 1e-4)
    assert_allclose(predicted.objective, truth.lower_bound_, rtol=1e-10)


def test_a_control_variate_without_trust_is_one_step_of_em():
    m_step = MStep(FULL)
    start = m_step.update(by_label(FULL, X, LABELS))
    scanned = evaluate(m_step, sample_of(X), start)
    step = control_variate_step(m_step, sample_of(X[:300], len(X)), scanned, 0.0, 1e-12, 30)
    resp = start.density.responsibilities(Rows(X))
    assert_same_mixture(step.mixture, moments(X, resp, "full"), 1e-9)


@pytest.mark.parametrize("covariance_type", TYPES)
def test_statistics_add_scale_and_subtract(covariance_type):
    m_step, rows = MStep(plain(covariance_type)), X[:300] + 1e6  # where raw moments cancel
    resp = np.random.default_rng(0).dirichlet(np.ones(3), 300).T
    a, b, whole = (
        m_step.model.statistics(rows[part], csr_array(resp[:, part]))
        for part in (slice(100), slice(100, None), slice(None))
    )
    for statistics, times_a in (a + b, 1), (a * 2.5 + b, 2.5), (whole - a, 0):
        weights = resp * np.repeat([times_a, 1], [100, 200])
        assert_allclose(statistics.weight, weights.sum(axis=1))
        found, expected = m_step.update(statistics), moments(rows, weights, covariance_type)
        assert_same_mixture(found, expected, 1e-8)
        assert_allclose(found.means, expected["means_"], rtol=0, atol=1e-7)


@pytest.mark.parametrize("covariance_type", TYPES)
def test_merged_statistics_are_those_of_the_joined_rows(covariance_type):
    model, cells = plain(covariance_type), np.digitize(X[:, 0], [-1, 0, 1, 2])
    statistics = merged(by_label(model, X, cells), np.array([0, 3]), np.array([4, 1]))
    weights = np.array([np.isin(cells, group) for group in ([2], [0, 4], [1, 3])], float)
    assert_same_mixture(MStep(model).update(statistics), moments(X, weights, covariance_type), 1e-9)


@pytest.mark.parametrize("covariance_type", TYPES)
def test_a_merge_costs_the_likelihood_that_it_loses(covariance_type):
    rows, labels = blobs(0, (400, 700, 500, 600), [[0, 0], [30, 0], [0, 45], [90, 70]], [1, 2])
    m_step = MStep(plain(covariance_type))

    def log_likelihood(labels):
        weights = np.array([labels == j for j in np.unique(labels)], float)
        own = moments(rows, weights, covariance_type)
        means, covariances, total = own["means_"], own["covariances_"], 0.0
        for j, members in enumerate(weights > 0):
            covariance = covariances if covariance_type == "tied" else covariances[j]
            normal = stats.multivariate_normal(means[j], covariance)
            total += (np.log(members.mean()) + normal.logpdf(rows[members])).sum()
        return total

    losses = {
        (a, b): log_likelihood(labels) - log_likelihood(np.where(labels == b, a, labels))
        for a, b in combinations(range(4), 2)
    }
    mixture = m_step.update(by_label(m_step.model, rows, labels))
    merges = Merges.of(m_step, sample_of(rows), mixture)
    assert list(zip(merges.first, merges.second, strict=True)) == sorted(losses, key=losses.get)
    assert_allclose(merges.losses, sorted(losses.values()), rtol=1e-4)


def test_a_merge_is_priced_from_the_responsibilities_and_not_from_old_parameters():
    rows, m_step = np.random.default_rng(3).normal(size=(4000, 2)), MStep(FULL)
    leaning = np.where(rows[:, 0] > 0, 0.6, 0.4)
    old = m_step.update_from(1.5 * rows, np.array([leaning, 1 - leaning]))

    def bound(resp):
        normal = stats.multivariate_normal(
            np.average(rows, 0, resp), np.cov(rows.T, aweights=resp, bias=True)
        )
        return resp @ (normal.logpdf(rows) + np.log(resp.mean() / resp))

    loss = sum(map(bound, old.density.responsibilities(Rows(rows)))) - bound(np.ones(len(rows)))
    assert_allclose(Merges.of(m_step, sample_of(rows), old).losses, [loss], atol=0.05)


def test_a_component_takes_part_in_one_merge_at_a_time():
    merges = Merges(None, np.array([0, 1, 2, 4]), np.array([1, 2, 3, 5]), np.arange(4.0))
    assert_array_equal(merges.cheapest(3), [[0, 2], [1, 3]])


def test_merging_down_joins_the_pieces_of_each_cluster():
    rows, labels = blobs(0, (2000, 600, 300), [[0, 0], [0, 9], [7, 18]], [[12, 1], [1, 1], [1, 1]])
    pieces = np.where(labels == 0, 2 + np.digitize(rows[:, 0], np.arange(-18, 19, 3)), labels - 1)
    m_step, sample = MStep(FULL), sample_of(rows)
    mixture = merge_down(m_step, sample, m_step.update(by_label(FULL, rows, pieces)), 3)
    truth = moments(rows, np.eye(3)[labels].T, "full")
    assert_same_mixture(mixture[mixture.means[:, 1].argsort()], truth, 1e-3)


@given(st.integers(0, 999), st.lists(st.integers(0, 60), max_size=5), st.booleans())
def test_joined_columns_are_those_of_all_rows(seed, cuts, weighted):
    rng = np.random.default_rng(seed)
    values = with_holes(rng.normal([0, 1e9, 0.1, 5], [1e-6, 1, 0, 3], (60, 4)), 0.2, seed)
    values[:40, 3] = np.nan  # so that some parts have no value at all
    rows = Rows(values, rng.uniform(0.1, 9, 60) if weighted else None, True)
    joined = Columns.join(
        [Columns.of(rows[part]) for part in np.split(np.arange(60), sorted(cuts))]
    )
    for i, column in enumerate(values.T):
        seen = ~np.isnan(column)
        column, weights = column[seen], rows.explicit_weights()[seen]
        assert_allclose(joined.weight[i], weights.sum())
        assert_allclose(joined.mean[i], np.average(column, weights=weights), rtol=1e-11)
        variance = np.cov(column - column[0], aweights=weights, bias=True)
        assert_allclose(joined.variance[i], variance, rtol=1e-6)
        assert (joined.low[i], joined.high[i]) == (column.min(), column.max())
    assert joined.constant.tolist() == [False, False, True, False]


@pytest.mark.parametrize("covariance_type", TYPES)
@pytest.mark.parametrize("distance", [1e9, 1e12, 1e37])
def test_a_start_very_far_from_the_rows_reaches_their_moments(covariance_type, distance):
    rows = np.random.default_rng(2).normal(20, size=(5000, 4))
    options = {"covariance_type": covariance_type, "reg_covar": 1e-6}
    found = GaussianMixture(means_init=np.full((1, 4), distance), **options).fit(rows)
    truth = sklearn.mixture.GaussianMixture(**options).fit(rows)
    assert_allclose(found.means_, truth.means_, rtol=1e-9)
    assert_allclose(found.covariances_, truth.covariances_, atol=1e-6)
