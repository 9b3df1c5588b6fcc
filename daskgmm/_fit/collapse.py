"""Finds components that owe their likelihood to a collapse, and judges fits without it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._fit.accelerate import Point, evaluate
from daskgmm._fit.rules import Rule
from daskgmm._fit.subject import Subject
from daskgmm._model.density import Mixture
from daskgmm._model.sample import Sample
from daskgmm._types import BoolArray, FloatArray

# One value that this many rows and this share of the weight repeat is a real point mass.
_MASS_ROWS, _MASS_SHARE = 20, 0.01
_SPIKE_COST = 10.0  # nats: more than a spare component gains by chance
STRAY = 15.0  # nats below the low scores, which no Gaussian tail reaches


@dataclass(frozen=True)
class Judge:
    rule: Rule
    subject: Subject

    def merit(self, point: Point, sample: Sample) -> float:
        """The objective, had no component collapsed. A spike on a far row keeps its gain."""
        widened, spikes = self._inspect(point.mixture, sample)
        if not spikes.any():
            return point.objective
        objective = min(evaluate(self.rule, sample, widened).objective, point.objective)
        return objective - _SPIKE_COST * spikes.sum() / sample.counts.sum()

    def spikes(self, mixture: Mixture, sample: Sample) -> BoolArray:
        """The components that sit on a few rows, or on a value that few rows repeat."""
        return self._inspect(mixture, sample)[1]

    def unspiked(self, mixture: Mixture, sample: Sample) -> Mixture:
        """The mixture with its spikes a third as wide as its typical component."""
        return self._inspect(mixture, sample)[0]

    def _inspect(self, mixture: Mixture, sample: Sample) -> tuple[Mixture, BoolArray]:
        structure, d = mixture.structure, self.subject.d
        needed = structure.rows_needed(d)
        few, flat = 2 * needed + 8, np.asarray(self.flat(mixture).any(axis=1))
        if len(self.subject.sample) <= len(flat):  # each distinct row is a component, rightly
            return mixture, np.zeros_like(flat)
        if not (flat.any() or (mixture.weights * len(sample) < 4 * few).any()):
            return mixture, flat
        counted = replace(sample.rows, weights=sample.counts)
        rows = mixture.density.e_step(counted)[0].moments.weight
        real = (rows >= _MASS_ROWS) & (mixture.weights >= _MASS_SHARE)
        suspect, starved = np.where(flat, ~real, rows < few), rows < needed - 0.5
        if (solid := suspect & ~flat & (rows >= 1.2 * needed + 4)).any():
            suspect &= ~(solid & _stand_apart(mixture, ~suspect, sample))
        if structure.shared or not suspect.any():
            return mixture, starved
        log_dets = structure.log_det(mixture.factors, d)
        sound = np.flatnonzero(~flat & ~suspect | (flat | suspect).all())
        sound = sound[np.argsort(log_dets[sound], kind="stable")]
        middle = np.searchsorted(np.cumsum(mixture.sizes[sound]), mixture.sizes[sound].sum() / 2)
        covariances = mixture.covariances.copy()
        typical = covariances[sound[middle]][None]
        covariances[suspect] = structure.clamp(covariances[suspect], typical / 9)
        widened = mixture.with_covariances(covariances)
        return widened, starved | (log_dets - structure.log_det(widened.factors, d) > 0.5)

    def flat(self, mixture: Mixture) -> BoolArray:
        """(k, d): where a component has no spread of its own, though the data has."""
        flat = self._at_floor(mixture)
        return flat & ~self._flat_data if flat.any() else flat

    def notes(self, mixture: Mixture) -> list[str]:
        """What a user should know about each collapsed component."""
        subject, notes = self.subject, []
        rows: FloatArray = mixture.weights * subject.weight / subject.row_weight
        needed = mixture.structure.rows_needed(int((~subject.columns.constant).sum()))
        for j, flat in enumerate(self.flat(mixture)):
            if rows[j] < needed - 0.5:
                notes.append(
                    f"component {j} holds only {rows[j]:.0f} row(s), too few for a "
                    f"{mixture.structure.name} covariance of {subject.d} column(s)"
                )
            elif flat.any():
                i = int(flat.argmax())
                level = mixture.variances[j, i] <= 2 * self.rule.floor.collapsed[i]
                value = f"= {mixture.means[j, i]:.10g}" if level else "follows from other columns"
                notes.append(
                    f"component {j} is a point mass of {rows[j]:,.0f} rows, in which column "
                    f"{subject.names[i]!r} {value}"
                )
        return notes

    def _at_floor(self, mixture: Mixture) -> BoolArray:
        floor = self.rule.floor
        given_earlier_columns = mixture.structure.diagonal(mixture.factors) ** -2.0
        collapsed = mixture.structure.diagonal(mixture.structure.restrict(floor.collapsed))
        limit = 100 * floor.share * mixture.variances + collapsed
        return (given_earlier_columns <= limit) & ~floor.constant

    @cached_property
    def _flat_data(self) -> BoolArray:
        sample = self.subject.sample
        whole = ~np.isnan(sample.values).any(axis=1)
        if whole.sum() <= self.subject.d:
            return np.zeros(self.subject.d, bool)
        single = self.rule.update_from(sample.values[whole], sample.weights[None, whole])
        return self._at_floor(single)[0]


def _stand_apart(mixture: Mixture, others: BoolArray, sample: Sample) -> BoolArray:
    """The components with no row that the `others` could explain: chance did not make them."""
    if not others.any():
        return others
    rest, d = mixture.density.only(others), mixture.means.shape[1]
    ordinary = rest.unit_free_score(sample.rows) > rest.constants.min() - d - STRAY
    labels = mixture.density.evaluate(sample.rows, scores=True).labels
    return np.bincount(labels[ordinary], minlength=len(others)) == 0


def without_spikes(subject: Subject, mixture: Mixture) -> Mixture:
    """Drop components on a few far rows, which would score those as the most normal of all."""
    rows = mixture.weights * subject.weight / subject.row_weight
    starved = (rows < mixture.structure.rows_needed(subject.d) - 0.5) & (mixture.weights <= 0.01)
    kept = np.flatnonzero(~starved & (rows >= 1.5))
    return mixture.reorder(kept) if len(kept) else mixture
