"""From each class's score to predictions, and Bayes' rule as the simplest source of scores."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskgmm._encoding.levels import kind_of
from daskgmm._engine.input.blocks import join_rows
from daskgmm._kernels.softmax import softmax
from daskgmm._model.density import SMALL_WORK, Density
from daskgmm._summaries.queries import Position
from daskgmm._types import FloatArray, Groups, InputError, IntArray, Rows

_MOST_SCORES = 2**22  # that are held at once: one for each row and class
# Below this, exp adds nothing to a sum of probabilities, and is slow where it underflows.
NEGLIGIBLE_LOG_PROBA = -100.0


def log_posterior(joint: FloatArray) -> FloatArray:
    """(classes, n) scores as log probabilities. A score of -inf stays so."""
    shifted = joint - joint.max(axis=0)
    shifted -= np.log(np.exp(shifted.clip(min=NEGLIGIBLE_LOG_PROBA)).sum(axis=0))
    return shifted


def posterior(joint: FloatArray) -> FloatArray:
    """(classes, n) scores as probabilities."""
    odds = np.exp(joint - joint.max(axis=0))
    return np.divide(odds, odds.sum(axis=0), out=odds)


class Rule(ABC):
    """A classifier of decoded rows. The methods that return lists are an `Output`'s functions."""

    @property
    @abstractmethod
    def labels(self) -> list[Hashable]:
        """The classes, in the order of their scores."""

    @abstractmethod
    def log_joint(self, rows: Rows) -> FloatArray:
        """(classes, n): the log probabilities, up to a term that all classes share."""

    def pieces(self, rows: Rows) -> Iterator[tuple[int, Rows]]:
        """As many rows at a time as memory holds the scores of, and where each piece starts."""
        step = max(_MOST_SCORES // len(self.labels), 1)
        return ((start, rows[start : start + step]) for start in range(0, len(rows), step))

    def classes(self, rows: Rows) -> list[np.ndarray]:
        return [self.log_joint(rows).argmax(axis=0)]

    def proba(self, rows: Rows) -> list[np.ndarray]:
        return [posterior(self.log_joint(rows)).T]

    def log_proba(self, rows: Rows) -> list[np.ndarray]:
        return [log_posterior(self.log_joint(rows)).T]

    def classes_and_proba(self, rows: Rows) -> list[np.ndarray]:
        joint = self.log_joint(rows)
        return [joint.argmax(axis=0), posterior(joint).T]


@dataclass(frozen=True)
class Bayes(Rule):
    """P(class | x) ∝ prior × density."""

    log_priors: FloatArray
    densities: Mapping[Hashable, Density]

    @property
    def labels(self) -> list[Hashable]:
        return list(self.densities)

    def log_joint(self, rows: Rows) -> FloatArray:
        scores = np.array([density.log_density(rows) for density in self.densities.values()])
        return scores + self.log_priors[:, None]


@dataclass(frozen=True, eq=False)
class JoinedDensities(Mapping[Hashable, Density]):
    """The classes' densities, as consecutive components of a single one."""

    labels: Sequence[Hashable]
    joined: Density  # its offsets are the log weights within each class
    sizes: IntArray  # (classes,): the number of components

    def __getitem__(self, label: Hashable) -> Density:
        return self._by_class[label]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def is_small(self, rows: Rows) -> bool:
        """Whether each class would be scored in NumPy, and memory holds all of them at once."""
        n_values, model = rows.values.size, self.joined.model
        if n_values * self.sizes.max() > SMALL_WORK or n_values * self.sizes.sum() > _MOST_SCORES:
            return False
        return not (rows.has_missing and np.isnan(rows.values[:, model.blocks[0]]).any())

    def scores(self, rows: Rows) -> FloatArray:
        """(classes, n): the log densities, up to a term that all classes share."""
        joint = self.joined.log_joint(rows)
        if len(joint) == len(self):
            return joint
        scores = np.empty((len(self), len(rows)))
        for score, own in zip(scores, self._components, strict=True):
            score[:] = softmax(joint[own], np.ones(len(rows)))[0]
        return scores

    @cached_property
    def _components(self) -> list[IntArray]:
        return np.split(np.arange(self.sizes.sum()), self.sizes.cumsum()[:-1])

    @cached_property
    def _by_class(self) -> dict[Hashable, Density]:
        return dict(zip(self.labels, map(self.joined.only, self._components), strict=True))


@dataclass(frozen=True)
class JoinedBayes(Bayes):
    """For a few rows, a call for each class would take far longer than the arithmetic does."""

    densities: JoinedDensities

    def log_joint(self, rows: Rows) -> FloatArray:
        if not self.densities.is_small(rows):
            return super().log_joint(rows)
        return self.densities.scores(rows) + self.log_priors[:, None]


@dataclass(frozen=True)
class Hits:
    """The query for the weight of the rows that are predicted as their class, and of them all."""

    rule: Rule
    ignored: Sequence[Hashable] = ()  # the groups that have no label
    size: int = 2

    def map(self, groups: Groups, position: Position) -> FloatArray:
        """The classes' rows are joined first, or each density would be called for each class."""
        groups = {label: rows for label, rows in groups.items() if label not in self.ignored}
        if not groups:
            return np.zeros(2)
        places = {label: place for place, label in enumerate(self.rule.labels)}
        known = next(iter(places))
        for label in groups:
            if kind_of(label) != kind_of(known):
                raise InputError(
                    f"y holds {label!r}, but the classes are such as {known!r}: convert it."
                )
        rows = join_rows(list(groups.values()))
        true = np.repeat([places.get(c, -1) for c in groups], list(map(len, groups.values())))
        found = [self.rule.classes(piece)[0] for _, piece in self.rule.pieces(rows)]
        weights = rows.explicit_weights()
        return np.array([weights[np.concatenate(found) == true].sum(), weights.sum()])

    def merge(self, results: Sequence[FloatArray]) -> FloatArray:
        return np.sum(results, axis=0)
