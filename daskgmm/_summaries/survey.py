"""The first scan: counts, classes, column statistics and a sample of rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from daskgmm._kernels.columns import describe
from daskgmm._summaries.queries import collect
from daskgmm._summaries.sample import Reservoir
from daskgmm._types import BoolArray, FloatArray, Groups, InputError, Rows

MAX_CLASSES = 10_000
SAMPLE_ROWS = 2**17  # for each class
SAMPLE_VALUES = 2**23  # for all classes together: 64 MiB


@dataclass(frozen=True)
class Columns:
    """Exact statistics of the values that each column has. Every array is (d,)."""

    weight: FloatArray
    mean: FloatArray
    scatter: FloatArray
    low: FloatArray
    high: FloatArray

    @classmethod
    def of(cls, rows: Rows) -> Columns:
        table = np.zeros((5, rows.values.shape[1]))
        table[3], table[4] = np.inf, -np.inf
        describe(rows.values, np.empty(0) if rows.weights is None else rows.weights, table)
        return cls(*table)

    @classmethod
    def join(cls, parts: Sequence[Columns]) -> Columns:
        """Pool disjoint sets of rows: S = Σ Sᵢ + wᵢ(μᵢ - μ)²."""
        weights, means, scatters, lows, highs = np.array(
            [list(vars(part).values()) for part in parts]
        ).transpose(1, 0, 2)
        weight, low = weights.sum(axis=0), lows.min(axis=0)
        base = np.take_along_axis(means, weights.argmax(axis=0)[None], axis=0)[0]
        mean = base + (weights * (means - base)).sum(axis=0) / np.where(weight > 0, weight, 1)
        scatter = (scatters + weights * (means - mean) ** 2).sum(axis=0)
        return cls(weight, mean, scatter, low, highs.max(axis=0))

    def __getitem__(self, columns: slice) -> Columns:
        return Columns(*(array[columns] for array in vars(self).values()))

    @property
    def constant(self) -> BoolArray:
        return self.low >= self.high

    @property
    def variance(self) -> FloatArray:
        return self.scatter / np.where(self.weight > 0, self.weight, 1)


@dataclass(frozen=True)
class Census:
    """What the survey learns of one class, or of all rows."""

    n_rows: int
    weight: float
    columns: Columns
    reservoir: Reservoir


@dataclass(frozen=True)
class Survey:
    """The query. Each piece of the data offers only its `share` of the sample, so few rows move."""

    seed: int
    d: int
    share: float
    rows: int = SAMPLE_ROWS

    def capacity(self, n_classes: int) -> int:
        return max(min(self.rows, SAMPLE_VALUES // (self.d * max(n_classes, 1))), 16)

    @property
    def size(self) -> int:
        return self.capacity(1) * self.d // 8

    def map(self, groups: Groups, position: tuple[int, int]) -> dict[Hashable, Census]:
        check_class_count(len(groups))
        rng = np.random.default_rng((self.seed, *position, 1))  # the 1: no stream that made data
        quota = int(self.capacity(len(groups)) * min(self.share, 1)) + 1
        return {
            label: Census(
                len(rows),
                len(rows) if rows.weights is None else float(rows.weights.sum()),
                Columns.of(rows),
                Reservoir.of(rows, quota, rng),
            )
            for label, rows in groups.items()
        }

    def merge(self, results: Sequence[Mapping[Hashable, Census]]) -> dict[Hashable, Census]:
        classes = collect(results)
        check_class_count(len(classes))
        return {
            label: Census(
                sum(part.n_rows for part in parts),
                sum(part.weight for part in parts),
                Columns.join([part.columns for part in parts]),
                Reservoir.join([part.reservoir for part in parts]).cut(self.capacity(len(classes))),
            )
            for label, parts in classes.items()
        }


def check_class_count(n_classes: int) -> None:
    if n_classes > MAX_CLASSES:
        raise InputError(
            f"y has more than {MAX_CLASSES:,} classes. If it is a quantity or an identifier, "
            "group its values into fewer classes."
        )
