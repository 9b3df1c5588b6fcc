"""Bayes' rule over one density for each class."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax, softmax

from daskgmm._encoding.levels import kind_of
from daskgmm._engine.input.blocks import join_rows
from daskgmm._families.family import Density
from daskgmm._summaries.queries import Position
from daskgmm._types import FloatArray, Groups, InputError, Rows

_SCORES = 2**22  # of rows under classes, that are held at once


@dataclass(frozen=True)
class Bayes:
    """P(class | x) ∝ prior × density."""

    log_priors: FloatArray
    densities: Mapping[Hashable, Density]

    def log_joint(self, rows: Rows) -> FloatArray:
        """(classes, n)"""
        scores = np.array([density.log_density(rows) for density in self.densities.values()])
        return scores + self.log_priors[:, None]

    def pieces(self, rows: Rows) -> Iterator[tuple[int, Rows]]:
        """As many rows at a time as memory holds the scores of, and where each piece starts."""
        step = max(_SCORES // len(self.densities), 1)
        return ((start, rows[start : start + step]) for start in range(0, len(rows), step))

    def classes(self, rows: Rows) -> list[np.ndarray]:
        return [self.log_joint(rows).argmax(axis=0)]

    def proba(self, rows: Rows) -> list[np.ndarray]:
        return [softmax(self.log_joint(rows), axis=0).T]

    def log_proba(self, rows: Rows) -> list[np.ndarray]:
        return [log_softmax(self.log_joint(rows), axis=0).T]

    def everything(self, rows: Rows) -> list[np.ndarray]:
        joint = self.log_joint(rows)
        return [joint.argmax(axis=0), softmax(joint, axis=0).T]


@dataclass(frozen=True)
class Hits:
    """The query for the weight of the rows that are predicted as their class, and of them all."""

    bayes: Bayes
    ignored: Sequence[Hashable] = ()  # the groups that have no label
    size: int = 2

    def map(self, groups: Groups, position: Position) -> FloatArray:
        """All classes' rows together, or each density would be called for each class."""
        groups = {label: rows for label, rows in groups.items() if label not in self.ignored}
        if not groups:
            return np.zeros(2)
        places = {label: place for place, label in enumerate(self.bayes.densities)}
        known = next(iter(places))
        for label in groups:
            if kind_of(label) != kind_of(known):
                raise InputError(
                    f"y holds {label!r}, but the classes are such as {known!r}: convert it."
                )
        rows = join_rows(list(groups.values()))
        true = np.repeat([places.get(c, -1) for c in groups], list(map(len, groups.values())))
        found = [self.bayes.classes(piece)[0] for _, piece in self.bayes.pieces(rows)]
        weights = rows.explicit_weights()
        return np.array([weights[np.concatenate(found) == true].sum(), weights.sum()])

    def merge(self, results: Sequence[FloatArray]) -> FloatArray:
        return np.sum(results, axis=0)
