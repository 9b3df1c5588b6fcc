"""The labelled rows that models are compared on, and their folds for cross-validation.

A row that is repeated, or has a large weight, says no more about a class's shape than one row, and
must never be scored by a model that has seen its copy. So folds and shrinkage count distinct rows.
The exception is a table of a few discrete columns, where independent rows are often equal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._summaries.evidence import chance_repeats
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import ROUNDING, BoolArray, FloatArray, IntArray, Rows

N_FOLDS = 4
NEVER_HELD_OUT = -1

# More rows than these would take longer, and hardly change which models are chosen.
_MOST_ROWS = 2**15
_MOST_VALUES = 2**20
_MOST_HELD_ROWS = 2**13
# With many classes, fewer rows are held out, since each has a score for every class.
_MOST_HELD_SCORES = 2**18
_FEWEST_HELD_ROWS = 2**8


@dataclass(frozen=True)
class Folds:
    """A sample of each class's distinct rows, sorted by class. All arrays have one entry a row."""

    values: FloatArray
    classes: IntArray  # positions among the classes
    weights: FloatArray  # the weight in the whole table that the row stands for
    observations: FloatArray  # how many independent rows it counts as
    folds: IntArray
    origins: IntArray  # its position in its class's sample
    parts: FloatArray  # the share of that row which it is; a row may be split among the folds

    @classmethod
    def of(cls, summaries: Sequence[DataSummary], class_weights: Sequence[float]) -> Folds:
        """The same rows always give the same folds."""
        rng, sizes = np.random.default_rng(0), np.array([len(each.drawn) for each in summaries])
        most = min(_MOST_ROWS, _MOST_VALUES // summaries[0].d)
        quotas = np.maximum(most * sizes // sizes.sum(), max(most // (2 * len(sizes)), N_FOLDS))
        by_class = [
            _class_rows(summary, place, quota, rng)
            for place, (summary, quota) in enumerate(zip(summaries, quotas, strict=True))
        ]
        values, classes, weights, observations, origins, parts = map(
            np.concatenate, zip(*by_class, strict=True)
        )
        weights *= (class_weights / np.bincount(classes, weights))[classes]
        folds = _assign_folds(classes, len(sizes))
        return cls(values, classes, weights, observations, folds, origins, parts)

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.values, self.weights, bool(np.isnan(self.values).any()))

    @cached_property
    def class_weights(self) -> FloatArray:
        return np.bincount(self.classes, self.weights).astype(float)

    @property
    def log_shares(self) -> FloatArray:
        return np.log(self.class_weights / self.class_weights.sum())

    @cached_property
    def rows_per_weight(self) -> FloatArray:
        """For each class, what turns a weight into an effective number of this sample's rows."""
        squares = np.bincount(self.classes, self.weights**2 / self.observations)
        return self.class_weights / squares

    @property
    def can_validate(self) -> bool:
        """Whether two classes or more have a row for every fold."""
        return bool((np.bincount(self.classes) >= N_FOLDS).sum() >= 2)

    def held_out(self) -> Iterator[BoolArray]:
        """For each fold, which rows it holds."""
        return (self.folds == fold for fold in range(self.folds.max() + 1))

    def targets(self, held: BoolArray | IntArray) -> tuple[IntArray, FloatArray]:
        """Some rows' classes, and weights that keep the classes' shares and count as rows."""
        classes, weights = self.classes[held], self.weights[held]
        weights = weights * self.class_weights[classes] / np.bincount(classes, weights)[classes]
        return classes, weights * (weights.sum() / (weights**2 / self.observations[held]).sum())

    def kept_shares(self, place: int, n_rows: int) -> FloatArray:
        """(folds, n_rows): the share of each row of a class's sample that a fold is fitted to."""
        own = (self.classes == place) & (self.folds != NEVER_HELD_OUT)
        kept = np.ones((self.folds.max() + 1, n_rows))
        np.subtract.at(kept, (self.folds[own], self.origins[own]), self.parts[own])
        return kept * (kept > ROUNDING)


def _class_rows(
    summary: DataSummary, place: int, quota: int, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """A priority sample in random order. A row of several observations is split among the folds."""
    sample = summary.drawn
    origins, weights = np.arange(len(sample)), sample.weights
    if len(sample) > quota:
        keys = rng.random(len(sample)) / weights
        limit = np.partition(keys, quota)[quota]
        origins, weights = np.flatnonzero(keys < limit), np.maximum(weights, 1 / limit)
    origins = rng.permutation(origins)
    values, weights = sample.values[origins], weights[origins]
    seen = replace(sample, counts=sample.counts * summary.repeats)
    by_chance = chance_repeats(seen) if seen.counts.max() > 1 else 1.0
    observations = seen.counts[origins].clip(1, by_chance)
    copies = np.minimum(observations + 1e-9, N_FOLDS).astype(np.int64)
    rows = np.repeat(np.arange(len(origins)), copies)
    parts = 1 / copies[rows]
    return (
        values[rows],
        np.full(len(rows), place),
        weights[rows] * parts,
        observations[rows] * parts,
        origins[rows],
        parts,
    )


def _assign_folds(classes: IntArray, n_classes: int) -> IntArray:
    """Rows take turns, so each fold has its share of each class. Of many rows, one fold is used."""
    wanted = np.clip(_MOST_HELD_SCORES // n_classes, _FEWEST_HELD_ROWS, _MOST_HELD_ROWS)
    period = max(N_FOLDS, len(classes) // wanted)
    folds = np.arange(len(classes)) % period
    n_used = max(round(wanted * period / len(classes)), 1)
    is_alone = np.bincount(classes)[classes] == 1
    return np.where((folds >= n_used) | is_alone, NEVER_HELD_OUT, folds)
