# mypy: disable-error-code="attr-defined"
"""Finds components that owe their likelihood to a collapse, and judges fits without it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from daskgmm._em.accelerate import Iterate, evaluate
from daskgmm._em.e_step import EStep
from daskgmm._em.m_step import MStep
from daskgmm._families.gaussian import Gaussians
from daskgmm._families.mixture import Mixture
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray

# One value that this many rows and this share of the weight repeat is a real point mass.
_MASS_ROWS, _MASS_SHARE = 20, 0.01
_SPIKE_COST = 10.0  # nats: more than a spare component gains by chance
STRAY = 15.0  # nats below the low scores, which no Gaussian tail reaches


@dataclass(frozen=True)
class CollapseCheck:
    m_step: MStep
    summary: DataSummary

    def merit(self, point: Iterate, sample: Sample) -> float:
        """The objective, had no component collapsed. A spike on a far row keeps its gain."""
        widened, spikes = self._inspect(point.mixture, sample)
        if not spikes.any():
            return point.objective
        objective = min(evaluate(self.m_step, sample, widened).objective, point.objective)
        return objective - _SPIKE_COST * spikes.sum() / sample.counts.sum()

    def spikes(self, mixture: Mixture, sample: Sample) -> BoolArray:
        """The components that sit on a few rows, or on a value that few rows repeat."""
        return self._inspect(mixture, sample)[1]

    def unspiked(self, mixture: Mixture, sample: Sample) -> Mixture:
        """The mixture with its spikes a third as wide as its typical component."""
        return self._inspect(mixture, sample)[0]

    def _inspect(self, mixture: Mixture, sample: Sample) -> tuple[Mixture, BoolArray]:
        structure, d = mixture.family.model, self.summary.d
        needed = structure.rows_needed(d)
        few, flat = (
            2 * needed + 8,
            np.asarray(self.m_step.family.flat(mixture.parameters, self.summary).any(axis=1)),
        )
        if len(self.summary.sample) <= len(flat):  # each distinct row is a component, rightly
            return mixture, np.zeros_like(flat)
        if not (flat.any() or (mixture.weights * len(sample) < 4 * few).any()):
            return mixture, flat
        counted = replace(sample.rows, weights=sample.counts)
        rows = EStep(mixture.density)(counted).statistics.weight
        real = (rows >= _MASS_ROWS) & (mixture.weights >= _MASS_SHARE)
        suspect, starved = np.where(flat, ~real, rows < few), rows < needed - 0.5
        if (solid := suspect & ~flat & (rows >= 1.2 * needed + 4)).any():
            suspect &= ~(solid & _stand_apart(mixture, ~suspect, sample))
        if structure.shared or not suspect.any():
            return mixture, starved
        log_dets = structure.log_det(mixture.parameters.factors, d)
        sound = np.flatnonzero(~flat & ~suspect | (flat | suspect).all())
        sound = sound[np.argsort(log_dets[sound], kind="stable")]
        middle = np.searchsorted(np.cumsum(mixture.sizes[sound]), mixture.sizes[sound].sum() / 2)
        covariances = mixture.parameters.covariances.copy()
        typical = covariances[sound[middle]][None]
        covariances[suspect] = structure.clamp(covariances[suspect], typical / 9)
        widened = with_covariances(mixture, covariances)
        return widened, starved | (
            log_dets - structure.log_det(widened.parameters.factors, d) > 0.5
        )


def with_covariances(mixture: Mixture, covariances: FloatArray) -> Mixture:
    parameters = Gaussians.of(mixture.parameters.model, mixture.means, covariances)
    return replace(mixture, parameters=parameters)


def _stand_apart(mixture: Mixture, others: BoolArray, sample: Sample) -> BoolArray:
    """The components with no row that the `others` could explain: chance did not make them."""
    if not others.any():
        return others
    rest, d = mixture.density.only(others), mixture.means.shape[1]
    ordinary = (
        rest.unit_free_score(sample.rows)
        > (rest.offsets + rest.parameters.log_peaks).min() - d - STRAY
    )
    labels = mixture.density.evaluate(sample.rows, scores=True).labels
    return np.bincount(labels[ordinary], minlength=len(others)) == 0


def without_spikes(summary: DataSummary, mixture: Mixture) -> Mixture:
    """Drop components on a few far rows, which would score those as the most normal of all."""
    rows = mixture.weights * summary.weight / summary.row_weight
    starved = (rows < mixture.family.model.rows_needed(summary.d) - 0.5) & (mixture.weights <= 0.01)
    kept = np.flatnonzero(~starved & (rows >= 1.5))
    return mixture[kept] if len(kept) else mixture
