"""The test that lets a fit skip the search for a better optimum."""

import numpy as np
import pytest

from benchmarks.data import blobs
from daskgmm import GaussianMixture
from daskgmm._em.m_step import MStep
from daskgmm._estimators.members import Member
from daskgmm._model.registry import ModelType
from daskgmm._starts.adequacy import judged
from daskgmm._summaries.sample import Sample
from tests.fitting import surveyed


def verdict(rows, means):
    """On the local optimum nearest to these means."""
    model = GaussianMixture(len(means), means_init=means, random_state=0).fit(rows)
    ones = np.ones(len(rows))
    return judged(Member(model).mixture, Sample(rows, ones, ones), overlapping=True)


@pytest.mark.parametrize("gap", [2.5, 12])
def test_normal_clusters_pass_whether_or_not_they_overlap(gap):
    centres = gap * np.array([[0, 0], [1, 0], [0, 1]])
    found = [verdict(blobs(seed, (400,) * 3, centres)[0], centres) for seed in range(10)]
    assert sum(each.adequate for each in found) >= 8


@pytest.mark.parametrize("seed", range(4))
def test_a_cluster_that_holds_two_groups_fails(seed):
    rows, _ = blobs(seed, (400,) * 3, [[0, 0], [30, 0], [36, 0]])
    assert not verdict(rows, [[-1, 0], [1, 0], [33, 0]]).adequate


@pytest.mark.parametrize("seed", range(3))
def test_a_constant_and_a_total_change_no_verdict(seed):
    rows, _ = blobs(seed, (400,) * 3, [[0, 0], [30, 0], [45, 0]])
    rows = np.c_[np.full(len(rows), 7.0), rows, 1000 * rows.sum(axis=1)]
    with surveyed(rows) as (_, summary):
        m_step, batch = MStep(ModelType("full").for_rows(summary, 3)), summary.sample

    def passes(cuts):
        resp = np.eye(3)[np.digitize(batch.values[:, 1], cuts)].T
        return judged(m_step.update_from(batch.values, resp), batch, overlapping=True).adequate

    assert passes([15, 37])
    assert not passes([0, 15])


def test_skewed_clusters_that_overlap_fail_although_no_split_pays_for_a_merge():
    rng = np.random.default_rng(1)
    centres = np.array([[0, 0], [4.5, 0]])
    rows = rng.gamma(16, 1 / 4, (2400, 2)) - 4 + centres.repeat(1200, axis=0)
    assert not verdict(rows, centres).adequate


@pytest.mark.parametrize("seed", range(4))
def test_a_clump_is_told_apart_from_the_clusters_that_hide_it(seed):
    centres = [[0, 0], [3, 0], [0.4, -0.5]]
    rows, truth = blobs(seed, (800, 800, 50), centres, [[1], [1], [0.02]])
    found = verdict(rows, centres[:2])
    assert not found.adequate
    assert (truth[found.with_clump == 2] == 2).mean() > 0.7
