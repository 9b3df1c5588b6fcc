"""The first scan: counts, classes, column statistics and a sample of rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskgmm._summaries.columns import Columns
from daskgmm._summaries.queries import Position, collect
from daskgmm._summaries.sample import Reservoir
from daskgmm._types import Groups, InputError, Rows

MAX_CLASSES = 10_000
SAMPLE_ROWS = 2**17  # for each class
SAMPLE_VALUES = 2**23  # for all classes together: 64 MiB


@dataclass(frozen=True)
class Census:
    """What the survey learns of one class, or of all rows."""

    n_rows: int
    weight: float
    columns: Columns
    reservoir: Reservoir

    @classmethod
    def of(cls, rows: Rows, size: int, rng: np.random.Generator) -> Census:
        weight = len(rows) if rows.weights is None else float(rows.weights.sum())
        return cls(len(rows), weight, Columns.of(rows), Reservoir.of(rows, size, rng))

    @classmethod
    def join(cls, parts: Sequence[Census], capacity: int) -> Census:
        return cls(
            sum(part.n_rows for part in parts),
            sum(part.weight for part in parts),
            Columns.join([part.columns for part in parts]),
            Reservoir.join([part.reservoir for part in parts], capacity),
        )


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
        return self.capacity(1) * self.d // 16  # a block's typical offer

    def map(self, groups: Groups, position: Position) -> dict[Hashable, Census]:
        check_class_count(len(groups))
        block, piece, n_blocks = position
        rng = np.random.default_rng((self.seed, block, piece, 1))  # 1 sets it apart from user seeds
        quota = int(self.capacity(len(groups)) * min(self.share * n_blocks, 1)) + 1
        return {label: Census.of(rows, quota, rng) for label, rows in groups.items()}

    def merge(self, results: Sequence[Mapping[Hashable, Census]]) -> dict[Hashable, Census]:
        classes = collect(results)
        check_class_count(len(classes))
        capacity = self.capacity(len(classes))
        return {label: Census.join(parts, capacity) for label, parts in classes.items()}


@dataclass(frozen=True)
class Sampled:
    """A question that takes a census beside other questions. It is its own answer."""

    rows: int  # the most that the sample keeps
    d: int
    census: Census | None = None

    @property
    def size(self) -> int:
        return self.rows * self.d

    def __call__(self, rows: Rows) -> Sampled:
        return replace(self, census=Census.of(rows, self.rows, np.random.default_rng(len(rows))))

    def __add__(self, other: Sampled) -> Sampled:
        assert self.census and other.census
        return replace(self, census=Census.join([self.census, other.census], self.rows))


def check_class_count(n_classes: int) -> None:
    if n_classes > MAX_CLASSES:
        raise InputError(
            f"y has more than {MAX_CLASSES:,} classes. If it is a quantity or an identifier, "
            "group its values into fewer classes."
        )
