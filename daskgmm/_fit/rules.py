"""Update rules: from moments to the next mixture. Workers know nothing of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from daskgmm._fit.floor import OWN_SHARE, Floor
from daskgmm._fit.subject import Subject
from daskgmm._model.covariance import Structure
from daskgmm._model.density import Density, Mixture
from daskgmm._model.moments import Moments
from daskgmm._model.sample import Sample

if TYPE_CHECKING:
    from daskgmm._fit.sketchpad import Sketchpad


@dataclass(frozen=True)
class Rule:
    """Maximum likelihood. Another rule overrides what it does differently.

    A rule climbs its objective: the log-likelihood under `density`, plus `penalty`.
    """

    structure: Structure
    floor: Floor
    may_collapse: ClassVar[bool] = True

    def update(self, moments: Moments) -> Mixture:
        """The M-step: μ = Σ r x / Σ r, and Σ = S / Σ r above the floor."""
        structure, centred = self.structure, moments.centred()
        covariances = structure.estimate(centred.second, centred.weight)
        covariances = self.floor.clamp(structure, self.floor.widen(structure, covariances))
        return Mixture.of(structure, centred.weight, centred.centre, covariances)

    def density(self, mixture: Mixture) -> Density:
        """What the E-step scores rows with."""
        return mixture.density

    def penalty(self, mixture: Mixture) -> float:
        return 0.0

    def lower_bound(self, objective: float, scored: Mixture, moments: Moments) -> float:
        """scikit-learn's `lower_bound_` for an iteration that had this `objective` per row."""
        return objective

    def simplify(self, mixture: Mixture, sample: Sample, pad: Sketchpad) -> Mixture:
        """Moves on the sample that the rule's own steps are too slow to make."""
        return mixture


def online_update(
    rule: Rule, memory: Moments, batch: Moments, forgetting: float
) -> tuple[Rule, Moments, Mixture]:
    """Online EM: the M-step on (1 - forgetting) × all earlier moments + the batch's."""
    rule = replace(rule, floor=rule.floor.thawed(batch))
    memory = (batch + memory * (1 - forgetting)).centred()
    return rule, memory, rule.update(memory)


def floor_for(subject: Subject, structure: Structure, k: int, reg_covar: float | str) -> Floor:
    if not isinstance(reg_covar, str):
        return Floor.fixed(reg_covar, subject.columns.constant)
    floor = Floor.automatic(structure, k, subject.sample, subject.columns, subject.scales)
    added, least = floor.added + subject.added_variance, subject.least_variance
    if least is None:
        return replace(floor, added=added)
    # A lent variance is in the column's unit, which a constant column's fixed one is not.
    added = np.where(floor.constant & (least > 0), OWN_SHARE * least, added)
    lent = structure.restrict(least) + (0 if floor.least is None else floor.least)
    return replace(floor, added=added, least=lent, collapsed=np.minimum(floor.collapsed, 2 * added))
