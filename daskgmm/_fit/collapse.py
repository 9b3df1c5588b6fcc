"""Finds components that owe their likelihood to a collapse, and judges fits without it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._fit.accelerate import Point, evaluate
from daskgmm._fit.rules import Rule
from daskgmm._fit.subject import Subject
from daskgmm._model.density import Mixture
from daskgmm._model.moments import Moments
from daskgmm._model.sample import Sample
from daskgmm._types import BoolArray, FloatArray

# One value that this many rows and this share of the weight repeat is a real point mass.
_MASS_ROWS, _MASS_SHARE = 20, 0.01
_SPIKE_COST = 10.0  # nats: more than a spare component gains by chance


@dataclass(frozen=True)
class Judge:
    rule: Rule
    subject: Subject

    def merit(self, point: Point, sample: Sample) -> float:
        """The objective, had no component collapsed. A spike on a far row keeps its gain."""
        widened, n_spikes = self.unspiked(point.mixture, sample)
        if not n_spikes:
            return point.objective
        objective = min(evaluate(self.rule, sample, widened).objective, point.objective)
        return objective - _SPIKE_COST * n_spikes / sample.counts.sum()

    def unspiked(self, mixture: Mixture, sample: Sample) -> tuple[Mixture, int]:
        """The mixture with its spikes a third as wide as its typical component, and their count."""
        structure, d = mixture.structure, self.subject.d
        few = 2 * structure.rows_needed(d) + 8
        flat = self.flat(mixture).any(axis=1)
        if structure.shared or not (flat.any() or (mixture.weights * len(sample) < 4 * few).any()):
            return mixture, 0
        counted = replace(sample.rows, weights=sample.counts)
        rows = mixture.density.e_step(counted)[0].moments.weight
        real = (rows >= _MASS_ROWS) & (mixture.weights >= _MASS_SHARE)
        suspect = np.where(flat, ~real, rows < few)
        if not suspect.any():
            return mixture, 0
        sound = np.flatnonzero(~flat & ~suspect)
        if not len(sound):
            sound = np.arange(len(rows))
        sound = sound[np.argsort(structure.log_det(mixture.factors, d)[sound], kind="stable")]
        middle = np.searchsorted(np.cumsum(mixture.sizes[sound]), mixture.sizes[sound].sum() / 2)
        widened = mixture.covariances.copy()
        widened[suspect] = structure.clamp(widened[suspect], widened[sound[middle]][None] / 9)
        result = mixture.with_covariances(widened)
        growth = structure.log_det(mixture.factors, d) - structure.log_det(result.factors, d)
        return result, int((growth > 0.5).sum())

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
        moments = Moments.of(self.rule.structure, sample.values[whole], sample.weights[None, whole])
        return self._at_floor(self.rule.update(moments))[0]
