"""Update rules: from moments to the next mixture. Workers know nothing of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from daskgmm._fit.floor import Floor
from daskgmm._model.covariance import Structure
from daskgmm._model.density import Density, Mixture
from daskgmm._model.moments import Moments
from daskgmm._model.sample import Sample
from daskgmm._types import FloatArray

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

    def update_from(self, values: FloatArray, resp: FloatArray) -> Mixture:
        """The M-step on complete rows, given their (k, n) weighted responsibilities."""
        return self.update(Moments.of(self.structure, values, resp))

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
