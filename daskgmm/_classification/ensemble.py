"""The fitted classifier: class mixtures, discriminants and the weights that combine them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._classification.bayes_rule import Bayes, Rule, log_posterior
from daskgmm._classification.coordinates import Coordinates, Points
from daskgmm._classification.discriminants import Discriminant
from daskgmm._classification.stacking import MIXTURE_ENTRIES, Stack, evidence, mixture_entries
from daskgmm._types import FloatArray, Rows, checked

PIECE_VALUES = 2**17  # coordinates that are computed at once, so that they stay in the cache
_FEWEST_PIECE_ROWS = 512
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
            "discriminants": [vars(each) for each in self.discriminants],
            "coordinates": self.coordinates and self.coordinates.to_fields(),
        }

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], n_classes: int) -> Ensemble:
        discriminants = [Discriminant(**each) for each in fields["discriminants"]]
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
        return (
            np.einsum("m,mcn->cn", weights, mixture_entries(evidence(joint)))
            + stack.biases[:, None]
        )

    def _add_discriminants(self, rows: Rows, coordinates: Coordinates, joint: FloatArray) -> None:
        weighted = list(
            zip(
                self.ensemble.stack.weights[MIXTURE_ENTRIES:],
                self.ensemble.discriminants,
                strict=True,
            )
        )
        widest = max(max(each.matrix.shape[1], len(each.constants)) for _, each in weighted)
        for piece in pieces(len(rows), widest):
            points = Points(coordinates, rows.values[piece])
            for weight, each in weighted:
                joint[:, piece] += weight * evidence(each.log_joint(points[each.view]))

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


def pieces(n_rows: int, width: int) -> list[slice]:
    """Runs of rows whose coordinates, of this width, fit in the processor's cache."""
    step = max(PIECE_VALUES // width, _FEWEST_PIECE_ROWS)
    return [slice(start, start + step) for start in range(0, n_rows, step)]
