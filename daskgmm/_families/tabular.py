"""Normal components for the numeric columns, times a categorical distribution for each other.

The methods' d counts all of a model's columns, so they give the inner family their own.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from daskgmm._encoding.encoding import POSITIVE, ZERO, Encoding
from daskgmm._families.categorical import Categorical
from daskgmm._families.conditional import CodedCells, Conditional
from daskgmm._families.covariance import FULL
from daskgmm._families.family import Density, Family, Parameters
from daskgmm._families.gaussian import Gaussian
from daskgmm._families.normal import Normal, log_prob_one_by_one
from daskgmm._families.tabular_density import TabularDensity, TabularParameters, TabularStatistics
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray, IntArray, Rows, checked

_SOFTENING = 0.2  # of a start's counts are spread over all levels, since EM is slow to leave a 0
_ROWS_IN_A_CLASS = 0.5  # imaginary, of each level: a class is to predict, and not to be likeliest
_LEVEL_WORK = 4  # a lookup and a count, in multiplications


def for_encoding(family: Family, encoding: Encoding) -> Family:
    """The family for a model's columns, given that for its numeric ones."""
    if encoding.is_plain:
        return family
    check_combination(family, bool(encoding.categories))
    assert isinstance(family, Normal)
    # Without numeric columns all covariance types are the same: latent class analysis.
    return Tabular(family if encoding.n_numeric else Gaussian(FULL), Categorical(encoding))


def check_combination(family: Family, has_categories: bool) -> None:
    if not isinstance(family, Normal):
        parameter = "categorical_features" if has_categories else "log_features"
        raise ValueError(
            f"noise cannot be combined with {parameter}: a box holds no levels and no share of "
            "zeros. Use noise=False, or leave those columns out with `columns=`."
        )


@dataclass(frozen=True)
class Tabular(Family):
    inner: Normal
    levels: Categorical

    @property
    def encoding(self) -> Encoding:
        return self.levels.encoding

    def split(self, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The numeric columns, and the codes."""
        return values[:, : self._d], values[:, self._d :]

    def regularized(self, summary: DataSummary, k: int, reg_covar: float | str) -> Tabular:
        levels = self.levels
        if summary.pool is not None:
            levels = replace(levels, least_rows=_ROWS_IN_A_CLASS)
        return Tabular(self.inner.regularized(summary.numeric, k, reg_covar), levels)

    def blurred(self, summary: DataSummary, share: float) -> Tabular:
        levels = replace(self.levels, least_ratio=self.levels.least_ratio + share)
        return Tabular(self.inner.blurred(summary.numeric, share), levels)

    def relatives(self) -> Sequence[Family]:
        return [replace(self, inner=each) for each in self.inner.relatives()]  # type: ignore[arg-type]

    def density(self, offsets: FloatArray, parameters: TabularParameters) -> Density:
        scoring = replace(self.inner, floor=None)  # workers need none
        return TabularDensity(replace(self, inner=scoring), offsets, parameters)

    def log_prob(self, parameters: TabularParameters, rows: Rows) -> FloatArray:
        return log_prob_one_by_one(self, parameters, rows)

    def statistics(self, values: FloatArray, resp: csr_array) -> TabularStatistics:
        numbers, codes = self.split(values)
        if self.encoding.amounts:
            numbers, groups = numbers.copy(), resp.argmax(axis=0)
            for feature, column, zero in self._zeros():
                is_zero = values[:, self.encoding.code_column[feature]] == zero
                _lend_to_zeros(numbers[:, column], is_zero, groups)
        counts = self.levels.counts(codes, resp)
        counts += _SOFTENING * (self.levels.expected(counts) - counts)
        return TabularStatistics.of(self.inner.statistics(numbers, resp), counts)

    def maximize(
        self, statistics: TabularStatistics, previous: TabularParameters | None
    ) -> TabularParameters:
        inner = self.inner
        if self.encoding.amounts:
            observed = np.zeros((len(statistics.weight), self._d))
            for _, column, zero in self._zeros():
                observed[:, column] = statistics.counts[:, zero - ZERO + POSITIVE]
            inner = inner.observing(observed.clip(min=0))
        numbers = inner.maximize(statistics.numbers, previous and previous.numbers)
        return TabularParameters(numbers, self.levels.estimate(statistics.counts))

    def expected_log_prob(
        self, parameters: TabularParameters, statistics: TabularStatistics
    ) -> FloatArray:
        """Without the amounts' Jacobian, which no parameter changes."""
        own = self.inner.expected_log_prob(parameters.numbers, statistics.numbers)
        return own + (statistics.counts * self.levels.log_proba(parameters.proba)).sum(axis=1)

    def merge_loss(
        self, statistics: TabularStatistics, parameters: TabularParameters, a: IntArray, b: IntArray
    ) -> FloatArray:
        def likelihood(counts: FloatArray) -> FloatArray:
            return (counts * self.levels.log_proba(self.levels.estimate(counts))).sum(axis=1)

        counts, own = statistics.counts, likelihood(statistics.counts)
        numeric = self.inner.merge_loss(statistics.numbers, parameters.numbers, a, b)
        return numeric + own[a] + own[b] - likelihood(counts[a] + counts[b])

    def squared_change(
        self, change: TabularStatistics, parameters: TabularParameters
    ) -> FloatArray:
        units = parameters.proba + self.levels.shares + ~self.levels.listed
        own = (change.counts**2 / units).sum(axis=1)
        return own + self.inner.squared_change(change.numbers, parameters.numbers)

    def draw(
        self, parameters: TabularParameters, labels: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        """An amount that is 0 gets a logarithm too, which means nothing."""
        numbers = self.inner.draw(parameters.numbers, labels, rng)
        return np.hstack([numbers, self.levels.draw(parameters.proba, labels, rng)])

    def condition(self, parameters: TabularParameters, values: FloatArray) -> Conditional:
        numbers, codes = self.split(values)
        own = self.inner.condition(parameters.numbers, numbers)
        coded = CodedCells.of(codes, self.levels.log_proba(parameters.proba), self.levels.lifts)
        return replace(own, log_density=own.log_density + coded.log_density, coded=coded)

    def normal_part(self, parameters: TabularParameters) -> tuple[Family, Parameters]:
        return self.inner, parameters.numbers

    def n_parameters(self, k: int, d: int) -> int:
        return self.inner.n_parameters(k, self._d) + k * self.levels.n_parameters

    def n_values(self, k: int, d: int) -> int:
        return self.inner.n_values(k, self._d) + k * len(self.levels.shares)

    def row_work(self, k: int, d: int) -> int:
        return self.inner.row_work(k, self._d) + k * _LEVEL_WORK * len(self.encoding.coded)

    def coordinates(self, values: FloatArray) -> FloatArray:
        numbers, codes = self.split(values)
        return np.hstack([numbers, self.levels.coordinates(codes)])

    def centres(self, parameters: TabularParameters) -> FloatArray:
        return np.hstack([self.means(parameters), self.levels.centres(parameters.proba)])

    def units(self, local_scales: FloatArray) -> FloatArray:
        return np.append(self.inner.units(local_scales), np.ones(self.levels.n_coordinates))

    def to_attributes(self, parameters: TabularParameters) -> dict[str, Any]:
        encoding, proba = self.encoding, parameters.proba
        by_level = {encoding.names[i]: proba[:, encoding.slots(i)] for i in encoding.categories}
        zeros = {encoding.names[i]: proba[:, zero] for i, _, zero in self._zeros()}
        own = {"category_proba_": by_level, "zero_proba_": zeros}
        return self.inner.to_attributes(parameters.numbers) | own

    def from_attributes(self, attributes: Mapping[str, Any], k: int, d: int) -> TabularParameters:
        encoding, proba = self.encoding, np.zeros((k, len(self.levels.shares)))
        for feature, levels in encoding.coded.items():
            name = encoding.names[feature]
            attribute = "zero_proba_" if feature in encoding.amounts else "category_proba_"
            given, title = attributes.get(attribute, {}).get(name), f"{attribute}[{name!r}]"
            if feature in encoding.amounts:
                zeros = checked(given, title, (k,))
                given = np.column_stack([zeros, 1 - zeros])
            own = proba[:, encoding.slots(feature)] = checked(given, title, (k, len(levels)))
            if own[:, levels.weights > 0].min() <= 0 or abs(own.sum(axis=1) - 1).max() > 1e-6:
                raise ValueError(f"{title} should hold each component's probabilities, above 0.")
        return TabularParameters(self.inner.from_attributes(attributes, k, self._d), proba)

    def as_sklearn(self, parameters: TabularParameters) -> tuple[str, dict[str, Any]]:
        raise ValueError(
            "scikit-learn has no categories and no log scale, so to_sklearn needs a model without "
            "categorical_features and log_features."
        )

    def moved_to(self, parameters: TabularParameters, means: FloatArray) -> TabularParameters:
        return replace(parameters, numbers=self.inner.moved_to(parameters.numbers, means))

    def assembled(self, means: FloatArray, covariances: FloatArray) -> TabularParameters:
        return self.with_shares(self.inner.assembled(means, covariances))

    def with_shares(self, numbers: Parameters) -> TabularParameters:
        """Components that differ in their numeric columns alone."""
        k = len(self.inner.means(numbers))
        return TabularParameters(numbers, np.tile(self.levels.shares, (k, 1)))

    def recoded(
        self, parameters: TabularParameters, memory: Any, encoding: Encoding
    ) -> tuple[Tabular, TabularParameters, Any]:
        """For other levels. A new one has the same probability in all components."""
        levels = replace(self.levels, encoding=encoding)
        proba = levels.normalized(levels.moved(parameters.proba, self.encoding, levels.shares))
        if memory is not None:
            memory = memory | {"counts": levels.moved(memory["counts"], self.encoding, 0.0)}
        return replace(self, levels=levels), replace(parameters, proba=proba), memory

    def memory(self, statistics: TabularStatistics) -> dict[str, Any]:
        return {"numbers": self.inner.memory(statistics.numbers), "counts": statistics.counts}

    def remembered(
        self, parameters: TabularParameters, sizes: FloatArray, memory: Any
    ) -> TabularStatistics:
        counts = parameters.proba * sizes[:, None]
        if memory is not None:
            counts, memory = checked(memory["counts"], "counts", counts.shape), memory["numbers"]
        return TabularStatistics.of(
            self.inner.remembered(parameters.numbers, sizes, memory), counts
        )

    def checksum(self, parameters: TabularParameters) -> int:
        # An amount's two probabilities come back from one attribute, and so are rounded.
        rounded = parameters.proba.astype(np.float32, order="C")
        return zlib.crc32(rounded.data, self.inner.checksum(parameters.numbers))

    def lowest_ordinary_score(self, density: Density, share: float) -> float:
        assert isinstance(density, TabularDensity)
        proba = density.parameters.proba
        log_proba, starts = self.levels.log_proba(proba), self.encoding.starts[:-1]
        means, squares = (np.add.reduceat(proba * log_proba**n, starts, axis=1) for n in (1, 2))
        sds = np.sqrt((squares - means**2).sum(axis=1).clip(min=0))
        offsets = density.offsets + means.sum(axis=1) + ndtri(share) * sds
        return self.inner.lowest_ordinary_score(replace(density.numeric, offsets=offsets), share)

    # The rest is the numeric columns' alone.

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def trusts_units(self) -> bool:  # type: ignore[override]
        return self.inner.trusts_units

    def means(self, parameters: TabularParameters) -> FloatArray:
        return self.inner.means(parameters.numbers)

    def variances(self, parameters: TabularParameters) -> FloatArray:
        return self.inner.variances(parameters.numbers)

    def rows_needed(self, d: int) -> int:
        return self.inner.rows_needed(self._d)

    def settings(self, d: int) -> dict[str, Any]:
        return self.inner.settings(self._d)

    def defects(
        self, parameters: TabularParameters, rows: FloatArray, summary: DataSummary
    ) -> list[str]:
        return self.inner.defects(parameters.numbers, rows, summary.numeric) if self._d else []

    def floor_fields(self) -> dict[str, Any] | None:
        return self.inner.floor_fields()

    def resumed(self, fields: Mapping[str, Any] | None, reg_covar: float | str, d: int) -> Tabular:
        return replace(self, inner=self.inner.resumed(fields, reg_covar, self._d))

    def after(self, batch: TabularStatistics) -> Tabular:
        return replace(self, inner=self.inner.after(batch.numbers))  # type: ignore[arg-type]

    @property
    def _d(self) -> int:
        return self.encoding.n_numeric

    def _zeros(self) -> list[tuple[int, int, int]]:
        """For each amount: its feature, its numeric column and its slot for 0."""
        own = self.encoding
        return [(i, own.number_column[i], own.slots(i).start + ZERO) for i in own.amounts]


def _lend_to_zeros(logs: FloatArray, is_zero: BoolArray, groups: IntArray) -> None:
    """Give each zero the logarithm of another row in its group, or of any if that has few.

    A mean in its place would start a component too narrow, which EM is slow to mend.
    """
    lenders, takers = np.flatnonzero(~is_zero), np.flatnonzero(is_zero)
    if not len(lenders):
        return
    lenders = lenders[np.argsort(groups[lenders], kind="stable")]
    sizes = np.bincount(groups[lenders], minlength=groups.max() + 1)
    firsts, own = (np.cumsum(sizes) - sizes)[groups[takers]], sizes[groups[takers]]
    turns = np.random.default_rng(0).integers(len(lenders), size=len(takers))
    logs[takers] = logs[lenders[np.where(own > 1, firsts + turns % np.maximum(own, 1), turns)]]
