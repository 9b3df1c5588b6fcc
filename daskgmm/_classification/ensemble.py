"""The fitted classifier: class mixtures, discriminants and the weights that combine them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._classification.bayes_rule import Bayes, Rule, log_posterior
from daskgmm._classification.coordinates import Coordinates, Points, pieces
from daskgmm._classification.discriminants import Discriminant
from daskgmm._classification.stacking import MIXTURE_ENTRIES, Stack, evidence, mixture_entries
from daskgmm._types import FloatArray, Rows, checked

# Up to this many rows × components, NumPy takes a few milliseconds, which would never repay a
# compilation.
_SMALL_WORK = 2**20
# A row that unexpectedly lacks this share of its cells is left to the mixtures alone.
_TOO_INCOMPLETE = 0.25


@dataclass(frozen=True)
class Ensemble:
    """What a classifier holds besides its public attributes."""

    log_shares: FloatArray  # of the classes among the fitted rows
    calibration: Stack  # of the classes' mixtures alone
    stack: Stack  # of the mixtures, and then of each discriminant
    discriminants: Sequence[Discriminant] = ()
    coordinates: Coordinates | None = None

    def to_fields(self) -> dict[str, Any]:
        """As the saved format has it."""
        return {
            "log_shares": self.log_shares,
            "calibration": vars(self.calibration),
            "stack": vars(self.stack),
            "discriminants": [each.to_fields() for each in self.discriminants],
            "coordinates": self.coordinates and self.coordinates.to_fields(),
        }

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], n_classes: int) -> Ensemble:
        discriminants = list(map(Discriminant.from_fields, fields["discriminants"]))
        calibration, stack = Stack(**fields["calibration"]), Stack(**fields["stack"])
        by_class = [fields["log_shares"], calibration.biases, stack.biases]
        checked(by_class, "ensemble", (3, n_classes))
        checked(stack.weights, "ensemble", (MIXTURE_ENTRIES + len(discriminants),))
        coordinates = Coordinates.from_fields(fields["coordinates"]) if discriminants else None
        return cls(fields["log_shares"], calibration, stack, discriminants, coordinates)


@dataclass(frozen=True)
class Stacked(Rule):
    """The ensemble's probabilities, moved from the classes' fitted shares to the rule's priors."""

    bayes: Bayes
    ensemble: Ensemble

    @property
    def labels(self) -> list[Hashable]:
        return self.bayes.labels

    def log_joint(self, rows: Rows) -> FloatArray:
        ensemble = self.ensemble
        if ensemble.coordinates is None:
            joint = self._of_mixtures(rows, ensemble.calibration)
        else:
            joint = self._of_mixtures(rows, ensemble.stack)
            self._add_discriminants(rows, ensemble.coordinates, joint)
            if rows.has_missing:
                self._marginalize(rows, ensemble.coordinates, joint)
        if rows.has_missing:
            joint[:, np.isnan(rows.values).all(axis=1)] = ensemble.log_shares[:, None]
        return joint + (self.bayes.log_priors - ensemble.log_shares)[:, None]

    def _of_mixtures(self, rows: Rows, stack: Stack) -> FloatArray:
        weights = stack.weights[:MIXTURE_ENTRIES]
        if not weights.any():
            return stack.biases[:, None].repeat(len(rows), axis=1)
        joint = replace(self.bayes, log_priors=self.ensemble.log_shares).log_joint(rows)
        entries = mixture_entries(evidence(joint, self._is_large(rows)))
        return np.einsum("m,mcn->cn", weights, entries) + stack.biases[:, None]

    def _is_large(self, rows: Rows) -> bool:
        n_components = sum(len(each.constants) for each in self.ensemble.discriminants)
        return len(rows) * (len(self.ensemble.log_shares) + n_components) > _SMALL_WORK

    def _add_discriminants(self, rows: Rows, coordinates: Coordinates, joint: FloatArray) -> None:
        weights, models = self.ensemble.stack.weights[MIXTURE_ENTRIES:], self.ensemble.discriminants
        widest = max(len(joint), *(each.matrix.shape[1] for each in models))
        compiled = self._is_large(rows)
        for piece in pieces(len(rows), widest):
            points = Points(coordinates, rows.values[piece])
            for weight, each in zip(weights, models, strict=True):
                joint[:, piece] += weight * each.evidence(points[each.view], compiled)

    def _marginalize(self, rows: Rows, coordinates: Coordinates, joint: FloatArray) -> None:
        """Lean on the mixtures where a row lacks cells that every fitted row had.

        The discriminants fill such a cell with a typical value, and no held-out row has shown what
        that costs. The mixtures integrate over it.
        """
        lacking = (np.isnan(rows.values) & coordinates.complete).mean(axis=1)
        if not len(own := np.flatnonzero(lacking)):
            return
        share = np.minimum(lacking[own] / _TOO_INCOMPLETE, 1)
        marginal = log_posterior(self._of_mixtures(rows[own], self.ensemble.calibration))
        with np.errstate(divide="ignore"):
            filled = log_posterior(joint[:, own]) + np.log1p(-share)
        joint[:, own] = np.logaddexp(filled, marginal + np.log(share))
