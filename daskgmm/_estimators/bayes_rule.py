"""Bayes' rule over one density for each class."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax, softmax

from daskgmm._families.family import Density
from daskgmm._types import FloatArray, InputError, Rows


@dataclass(frozen=True)
class Bayes:
    """P(class | x) ∝ prior × density."""

    log_priors: FloatArray
    densities: Mapping[Hashable, Density]

    def log_joint(self, rows: Rows) -> FloatArray:
        """(classes, n)"""
        scores = np.array([density.log_density(rows) for density in self.densities.values()])
        return scores + self.log_priors[:, None]

    def classes(self, rows: Rows) -> list[np.ndarray]:
        return [self.log_joint(rows).argmax(axis=0)]

    def proba(self, rows: Rows) -> list[np.ndarray]:
        return [softmax(self.log_joint(rows), axis=0).T]

    def log_proba(self, rows: Rows) -> list[np.ndarray]:
        return [log_softmax(self.log_joint(rows), axis=0).T]

    def everything(self, rows: Rows) -> list[np.ndarray]:
        joint = self.log_joint(rows)
        return [joint.argmax(axis=0), softmax(joint, axis=0).T]

    def hits(self, label: Hashable, rows: Rows) -> list[float]:
        """The weight of one class's rows that are predicted as it, and of them all."""
        if isinstance(label, str) != isinstance(known := next(iter(self.densities)), str):
            raise InputError(
                f"y holds {label!r}, but the classes are such as {known!r}: convert it."
            )
        right = np.array([label == each for each in self.densities])
        weights, step = rows.explicit_weights(), max(2**22 // len(right), 1)
        found = [self.classes(rows[at : at + step])[0] for at in range(0, len(rows), step)]
        return [weights[right[np.concatenate(found)]].sum(), weights.sum()]
