"""Frees a component for rows that none explains, if merging two others costs less than they gain.

A rare group gains less than the noise of a small batch, so the start cannot see it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from daskgmm._em.m_step import MStep
from daskgmm._families.mixture import Mixture
from daskgmm._families.statistics import Statistics
from daskgmm._summaries.sample import Sample
from daskgmm._types import BoolArray, FloatArray

LOW_SHARE = 0.001  # of the rows, whose score marks the end of the ordinary ones
STRAY = 10.0  # nats below that score, which no Gaussian tail reaches
_REACH = 3.0  # local scales a column, from the heart of a group
_HEARTS = 8  # that are tried


@dataclass(frozen=True)
class Group:
    """Stray rows that lie together."""

    members: BoolArray  # among the strays
    statistics: Statistics  # of one component
    gain: float  # in nats, about

    @classmethod
    def among(
        cls, m_step: MStep, mixture: Mixture, strays: Sample, excess: FloatArray, units: FloatArray
    ) -> Group:
        """The group that loses most, of strays that each score `excess` below ordinary rows."""
        values, losses = mixture.density.impute(strays.rows), excess * strays.weights
        hearts = np.argsort(losses, kind="stable")[:: -(len(losses) // _HEARTS + 1)]
        points = m_step.family.coordinates(values)
        near = [(((points - points[at]) / units) ** 2).mean(axis=1) <= _REACH**2 for at in hearts]
        members = max(near, key=lambda rows: losses[rows].sum())
        resp = csr_array((strays.weights * members)[None])
        return cls(members, m_step.family.statistics(values, resp), float(losses[members].sum()))


def low_score(scores: FloatArray, weights: FloatArray) -> float:
    """The score at the lowest `LOW_SHARE` of the weight."""
    lowest = np.flatnonzero(scores <= np.partition(scores, len(scores) // 50)[len(scores) // 50])
    lowest = lowest[np.argsort(scores[lowest], kind="stable")]
    place = np.searchsorted(np.cumsum(weights[lowest]), LOW_SHARE * weights.sum())
    return float(scores[lowest[min(int(place), len(lowest) - 1)]])
