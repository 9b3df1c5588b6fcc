"""The interface between EM and a kind of component.

A `Component` is the mathematics of one block of columns, for all k clusters at once. It holds no
parameters. They are passed in, as any value that can be indexed by an array of cluster numbers,
such as a NumPy array whose first axis has length k.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from daskgmm._components.codec import Codec, unsupported
from daskgmm._components.conditional import Conditional
from daskgmm._components.prior import Prior
from daskgmm._kernels.levels import Lookup
from daskgmm._types import FloatArray, IntArray, Rows

Parameters: TypeAlias = Any

# A (k, n) array: each cluster's share of each row, times the row's weight. Starts pass a sparse
# one. Both kinds support `resp @ values` and `resp.sum(axis=1)`.
Responsibilities: TypeAlias = FloatArray | csr_array


class ColumnMoments(NamedTuple):
    """What each cluster expects of each column. Every array is (k, d)."""

    means: FloatArray
    variances: FloatArray
    conditional_variances: FloatArray  # given the block's other columns


class Cost(NamedTuple):
    """What a fit must know to plan its effort and memory."""

    n_values: int  # floats in the statistics of all k clusters
    row_work: int  # multiplications that an E-step spends on each row
    rows_needed: int  # the fewest rows that determine one cluster


@dataclass(frozen=True)
class Posterior:
    """The result of an E-step on some rows. What was not asked for may be empty."""

    log_likelihood: float  # Σ w log p(x)
    entropy: float  # -Σ w log max r, which ICL adds to BIC
    statistics: Any
    log_density: FloatArray  # (n,)
    labels: IntArray  # (n,)
    proba: FloatArray  # (n, k), times the rows' weights
    # (n,): the part of the log density that does not measure how unusual a row is. For example, a
    # row with a missing value has one factor fewer in its density, in that column's unit.
    unit_offset: FloatArray | float = 0.0
    noise: FloatArray | None = None  # (n,): what `proba` leaves to the background, if there is one

    @property
    def unit_free_score(self) -> FloatArray:
        """A log density that can be compared between rows, whichever values they lack."""
        return self.log_density - self.unit_offset


class Sweep(Protocol):
    """A compiled E-step. A `Lookup` adds what a model's other blocks say of each row."""

    @property
    def in_numpy(self) -> Sweep:
        """The same E-step for a few rows with missing values, which compiles nothing."""

    def evaluate(
        self, rows: Rows, lookup: Lookup, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior: ...

    def labels(self, rows: Rows) -> IntArray: ...

    def expectations(self, rows: Rows, lookup: Lookup) -> FloatArray:
        """(n, d): each missing value's mean, given the values that its row has."""


class LevelTable(NamedTuple):
    """The compiled form of a block of codes, which another block's `Sweep` looks up and counts."""

    log_proba: FloatArray  # padded, as `Lookup` takes it


@dataclass(frozen=True)
class Component(ABC):
    """The seven abstract methods are enough for scans, starts, acceleration and selection."""

    d: int  # the number of columns in its block

    name = "custom"  # what messages call it
    codec: ClassVar[Codec] = Codec()  # between its parameters and an estimator's attributes
    # Whether each cluster's M-step needs only its own statistics. Small mixtures then share steps,
    # in which `log_prob` and `statistics` may be given numbers as (k, n, d): rows for each cluster.
    is_separable = False

    @abstractmethod
    def log_prob(self, parameters: Parameters, values: FloatArray) -> FloatArray:
        """(k, n): the log density of each of (n, d) rows under each cluster."""

    @abstractmethod
    def statistics(
        self, values: FloatArray, resp: Responsibilities, parameters: Parameters | None
    ) -> Any:
        """The `Statistics` of some rows. `parameters` gave `resp`, or are None in a start."""

    @abstractmethod
    def maximize(self, statistics: Any, prior: Prior, previous: Parameters | None) -> Parameters:
        """The M-step, or DegenerateError. One that iterates begins at `previous`, if given."""

    @abstractmethod
    def expected_log_prob(self, parameters: Parameters, statistics: Any) -> FloatArray:
        """(k,): Σ r log p(x), from the statistics alone."""

    @abstractmethod
    def n_parameters(self, k: int) -> int:
        """The free parameters of k clusters, without their weights."""

    @abstractmethod
    def moments(self, parameters: Parameters) -> ColumnMoments:
        """The means order the clusters, and tell a start which of them are neighbours."""

    @abstractmethod
    def draw(
        self, parameters: Parameters, labels: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        """(n, d): a random row from the cluster that each label names."""

    def cost(self, k: int) -> Cost:
        return Cost(self.n_parameters(k), self.n_parameters(k), 1)

    def merge_loss(
        self, statistics: Any, parameters: Parameters, prior: Prior, a: IntArray, b: IntArray
    ) -> FloatArray:
        """For each pair of clusters a and b, the Σ r log p(x) that is lost if they become one."""
        apart = self.expected_log_prob(self.maximize(statistics, prior, parameters), statistics)
        both = statistics[a].merged_with(statistics[b])
        return apart[a] + apart[b] - self.expected_log_prob(self.maximize(both, prior, None), both)

    def condition(self, parameters: Parameters, values: FloatArray) -> Conditional:
        """The distribution of each of (n, d) values, given the other values in its row."""
        raise unsupported(self, "conditional distributions")

    def expected_statistics(self, parameters: Parameters, sizes: FloatArray) -> Any:
        """What rows of these (k,) weights, drawn from each cluster, would give on average."""
        raise unsupported(self, "partial_fit")

    def compile(self, offsets: FloatArray, parameters: Parameters) -> Sweep | LevelTable | None:
        """A faster form of `log_prob` and `statistics` for large work, if there is one."""
        return None
