"""The interface between EM and a kind of component.

A family says what one component is. It holds no parameters: they are passed in, as any value
with a leading axis of components that takes an index array, such as a NumPy array.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logsumexp

from daskgmm._families.box import Background
from daskgmm._families.conditional import Conditional
from daskgmm._families.statistics import Statistics
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray, IntArray, Rows

Parameters: TypeAlias = Any


class DegenerateError(ArithmeticError):
    """Statistics or parameters that describe no mixture, such as a singular covariance."""


class Family(ABC):
    """A kind of component. The abstract methods suffice for the scan, starts and acceleration."""

    trusts_units: ClassVar[bool] = True  # whether a start may also try the columns as they come

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call it. Families that differ in a search have different names."""

    @abstractmethod
    def log_prob(self, parameters: Parameters, rows: Rows) -> FloatArray:
        """(n, k): each row's log density under each component."""

    @abstractmethod
    def statistics(self, values: FloatArray, resp: csr_array) -> Any:
        """The `Statistics` of complete rows, given their (k, n) weighted responsibilities."""

    @abstractmethod
    def maximize(self, statistics: Any, previous: Parameters | None) -> Parameters:
        """The M-step, or DegenerateError. One that iterates begins at `previous`, if given."""

    @abstractmethod
    def expected_log_prob(self, parameters: Parameters, statistics: Any) -> FloatArray:
        """(k,): Σ r log p(x), from the statistics alone."""

    @abstractmethod
    def n_parameters(self, k: int, d: int) -> int:
        """The free parameters of k components, without their weights."""

    @abstractmethod
    def means(self, parameters: Parameters) -> FloatArray:
        """(k, d)"""

    @abstractmethod
    def draw(
        self, parameters: Parameters, labels: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        """A random row from the component that each label names."""

    def condition(self, parameters: Parameters, values: FloatArray) -> Conditional:
        """Each cell of (n, d) values given its row's other cells, for a few rows at a time."""
        raise self._lacks("conditional distributions")

    def density(self, offsets: FloatArray, parameters: Parameters) -> Density:
        """What scores rows. A family with a compiled sweep returns its own subclass."""
        return Density(self, offsets, parameters)

    def regularized(self, summary: DataSummary, k: int, reg_covar: float | str) -> Family:
        """This family, with what keeps its components from collapsing on these rows."""
        return self

    def background(self, parameters: Parameters) -> Background | None:
        """What takes the rows of no component, if anything does. Their label is `NOISE`."""
        return None

    def foreground(self, parameters: Parameters) -> tuple[Family, Parameters]:
        """The same components without their background."""
        return self, parameters

    def normal_part(self, parameters: Parameters) -> tuple[Family, Parameters]:
        """The same components on the numeric columns alone, and without their background."""
        return self.foreground(parameters)

    def relatives(self) -> Sequence[Family]:
        """Families that are easier to start, and whose clusters this one may begin with."""
        return ()

    def blurred(self, summary: DataSummary, share: float) -> Family:
        """This regularised family, with a share of each column's variance added to a component's.

        The detector smooths its densities so. A family that wraps another passes the call on.
        """
        return self

    def n_values(self, k: int, d: int) -> int:
        """About how many floats the statistics of k components take."""
        return self.n_parameters(k, d)

    def row_work(self, k: int, d: int) -> int:
        """About how many multiplications an E-step takes for each row."""
        return self.n_values(k, d)

    def rows_needed(self, d: int) -> int:
        """The fewest rows that determine a component."""
        return 1

    def squared_change(self, change: Any, parameters: Parameters) -> FloatArray:
        """(k,): the squared size of a difference of statistics, in each component's own units."""
        return change.weight**2

    def merge_loss(
        self, statistics: Any, parameters: Parameters, a: IntArray, b: IntArray
    ) -> FloatArray:
        """The Σ r log p(x) that is lost if each a and b become one component."""
        own = self.expected_log_prob(self.maximize(statistics, parameters), statistics)
        both = statistics[a].merged_with(statistics[b])
        return own[a] + own[b] - self.expected_log_prob(self.maximize(both, None), both)

    def defects(self, parameters: Parameters, rows: FloatArray, summary: DataSummary) -> list[str]:
        """What a user should know about collapsed components, which hold this many `rows` each."""
        return []

    # Starts measure distances between rows in some coordinates.

    def coordinates(self, values: FloatArray) -> FloatArray:
        """(n, e), of complete rows."""
        return values

    def centres(self, parameters: Parameters) -> FloatArray:
        """(k, e): the mean coordinates of each component's rows."""
        return self.means(parameters)

    def units(self, local_scales: FloatArray) -> FloatArray:
        """(e,): what the coordinates are divided by."""
        return local_scales

    # What an estimator needs besides: its parameters, its attributes and given starts.

    def settings(self, d: int) -> dict[str, Any]:
        """The parameters of `GaussianMixture` that ask for this family, with no "auto" left."""
        return {"covariance_type": self.name}

    def check_width(self, d: int) -> None:  # noqa: B027
        """Raise ValueError if this family cannot describe d columns."""

    def variances(self, parameters: Parameters) -> FloatArray:
        """(k, d)"""
        raise self._lacks("variances")

    def to_attributes(self, parameters: Parameters) -> dict[str, Any]:
        """The parameters as an estimator's public attributes."""
        raise self._lacks("attributes")

    def from_attributes(self, attributes: Mapping[str, Any], k: int, d: int) -> Parameters:
        """The inverse of `to_attributes`, which checks what a user may have set by hand."""
        raise self._lacks("attributes")

    def as_sklearn(self, parameters: Parameters) -> tuple[str, dict[str, Any]]:
        """The `covariance_type` and the attributes of the same components in scikit-learn."""
        raise self._lacks("equivalent in scikit-learn")

    def moved_to(self, parameters: Parameters, means: FloatArray) -> Parameters:
        """The same components with other means."""
        raise self._lacks("start from means")

    def given_covariances(self, precisions_init: Any, k: int, d: int) -> FloatArray:
        """What `assembled` takes, from what a user gave."""
        raise self._lacks("precisions_init: leave it out, and start from means_init")

    def assembled(self, means: FloatArray, covariances: FloatArray) -> Parameters:
        raise self._lacks("start from covariances")

    # What `partial_fit` needs. Between calls it keeps `floor_fields` and `memory`.

    def floor_fields(self) -> dict[str, Any] | None:
        """What `regularized` learnt from the rows, as the saved format has it."""
        return None

    def resumed(self, fields: Mapping[str, Any] | None, reg_covar: float | str, d: int) -> Family:
        """`regularized` again, from its `floor_fields`."""
        return self

    def after(self, batch: Any) -> Family:
        """Regularised for a stream that has now had a batch with these statistics."""
        return self

    def memory(self, statistics: Any) -> Any:
        """What the statistics know, and their regularised parameters have lost."""
        return None

    def remembered(self, parameters: Parameters, sizes: FloatArray, memory: Any) -> Any:
        """Statistics that give these parameters. The `memory` is None if it is not known."""
        raise self._lacks("partial_fit")

    def checksum(self, parameters: Parameters) -> int:
        """It changes if a `memory` no longer belongs to the parameters."""
        return 0

    def lowest_ordinary_score(self, density: Density, share: float) -> float:
        """The log density below which even the faintest component has this share of its rows."""
        return -np.inf

    def _lacks(self, what: str) -> ValueError:
        return ValueError(f"A mixture of {self.name} components has no {what}.")


@dataclass(frozen=True)
class Posterior:
    """What a density says of some rows. What was not asked for is empty."""

    log_likelihood: float  # Σ w log p(x)
    entropy: float  # -Σ w log max r, which ICL adds to BIC
    statistics: Any
    log_density: FloatArray  # (n,)
    labels: IntArray  # (n,)
    proba: FloatArray  # (n, k), times the rows' weights
    # (n,): the part of the log density that says nothing of how odd a row is, such as minus the
    # expected log density of its missing cells.
    unit_offset: FloatArray | float = 0.0
    noise: FloatArray | None = None  # (n,): what `proba` leaves to a background, if there is one

    @property
    def unit_free_score(self) -> FloatArray:
        """A log density that compares between rows, whatever their holes and amounts."""
        return self.log_density - self.unit_offset


@dataclass(frozen=True)
class Density:
    """Σⱼ exp(offsetⱼ) p(x | θⱼ). For maximum likelihood the offsets are the log weights."""

    family: Family
    offsets: FloatArray  # (k,)
    parameters: Parameters

    def __reduce__(self) -> tuple[type[Density], tuple[object, ...]]:
        return type(self), (self.family, self.offsets, self.parameters)  # without what is cached

    def evaluate(
        self,
        rows: Rows,
        *,
        statistics: bool = False,
        scores: bool = False,
        proba: bool = False,
        rough: bool = False,
    ) -> Posterior:
        """The E-step, in NumPy. The flags say what is wanted, and whether 0.01 nats are enough."""
        joint = self.family.log_prob(self.parameters, rows) + self.offsets
        log_density, weights = logsumexp(joint, axis=1), rows.explicit_weights()
        resp = np.exp(joint - log_density[:, None]) * weights[:, None]
        return Posterior(
            log_likelihood=float(weights @ log_density),
            entropy=float(weights @ (log_density - joint.max(axis=1))),
            statistics=self.family.statistics(rows.values, csr_array(resp.T))
            if statistics
            else None,
            log_density=log_density,
            labels=joint.argmax(axis=1),
            proba=resp,
        )

    @property
    def foreground(self) -> Density:
        """Without a background, on which all far rows score alike."""
        return self

    def only(self, components: np.ndarray) -> Density:
        return self.family.density(self.offsets[components], self.parameters[components])

    def log_density(self, rows: Rows) -> FloatArray:
        return self.evaluate(rows, scores=True).log_density

    def labels(self, rows: Rows) -> IntArray:
        return self.evaluate(rows, scores=True).labels

    def unit_free_score(self, rows: Rows) -> FloatArray:
        return self.evaluate(rows, scores=True).unit_free_score

    def responsibilities(self, rows: Rows) -> FloatArray:
        """(k, n), with columns that sum to 1."""
        return self.evaluate(Rows(rows.values, None, rows.has_holes), proba=True).proba.T.copy()

    def impute(self, rows: Rows) -> FloatArray:
        """The rows' values, with each hole's conditional mean in it."""
        if not rows.has_holes:
            return rows.values
        values = np.array(rows.values, float)
        holed = np.flatnonzero(np.isnan(values @ np.zeros(values.shape[1])))  # faster than any()
        own = values[holed]
        values[holed] = np.where(np.isnan(own), self.expectations(Rows(own, None, True)), own)
        return values

    def expectations(self, rows: Rows) -> FloatArray:
        """(n, d): in each hole, its mean given the cells that its row has."""
        raise ValueError(f"{self.family.name} components cannot fill missing values.")

    def expected_log_joint(self, statistics: Statistics) -> float:
        """EM's Q: Σⱼ Σ r (offsetⱼ + log p(x | θⱼ))."""
        present = self.offsets > -np.inf
        expected = self.family.expected_log_prob(self.parameters, statistics)
        return float(statistics.weight[present] @ self.offsets[present] + expected.sum())
