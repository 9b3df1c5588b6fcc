"""A model: a product of components over blocks of columns, an optional background, and a prior.

    p(x) = (1 - ε) Σⱼ πⱼ Π_blocks p(x_block | θⱼ) + ε · background(x)

It holds no fitted parameters. `mixture.py` joins it with those.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from daskgmm._components.component import ColumnMoments, Component, Cost, Responsibilities
from daskgmm._components.conditional import Conditional
from daskgmm._components.prior import Prior
from daskgmm._components.statistics import DegenerateError
from daskgmm._encoding.encoding import POSITIVE, Encoding
from daskgmm._model.values import ModelParameters, ModelStatistics
from daskgmm._types import NOISE, ROUNDING, BoolArray, FloatArray, IntArray


class Background(NamedTuple):
    """A model of one cluster with fixed parameters. It takes the rows that no cluster explains."""

    model: Model
    parameters: ModelParameters
    volume: float | None = None  # if the user gave one


@dataclass(frozen=True, eq=False)
class Model:
    """Its columns are the numeric ones, and then the encoding's codes in a block of their own."""

    components: tuple[Component, ...]
    encoding: Encoding = field(default_factory=lambda: Encoding(()))
    background: Background | None = None
    prior: Prior = field(default_factory=Prior)
    # Nested sets of the first block's columns that few rows have. Each is a (d,) mask.
    rare: tuple[BoolArray, ...] = ()
    # Whether a fit is so small that NumPy beats compiling. None decides by the size of each call.
    small: bool | None = None

    @property
    def name(self) -> str:
        """What messages call it. The models of one search have different names."""
        name = self.components[0].name
        if self.background is None:
            return name
        volume = self.background.volume
        return f"{name} (with noise{'' if volume is None else f' over a volume of {volume}'})"

    @property
    def settings(self) -> dict[str, Any]:
        """The parameters of `GaussianMixture` that ask for this model, without any "auto"."""
        settings: dict[str, Any] = {}
        for component in self.components:
            settings |= component.codec.settings(component)
        if self.background is not None:
            settings["noise"] = self.background.volume or True
        return settings

    @cached_property
    def blocks(self) -> list[slice]:
        """The columns of each component."""
        ends = accumulate((component.d for component in self.components), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    @property
    def d(self) -> int:
        return self.blocks[-1].stop

    @property
    def n_numeric(self) -> int:
        return self.d - len(self.encoding.coded)

    @cached_property
    def rows_needed(self) -> int:
        """The fewest rows that determine a cluster."""
        return self.cost(1).rows_needed

    def cost(self, k: int) -> Cost:
        values, work, rows = zip(*(each.cost(k) for each in self.components), strict=True)
        return Cost(sum(values), sum(work), max(rows))

    def n_parameters(self, k: int) -> int:
        """The free parameters of a mixture of k clusters, including its weights."""
        own = sum(component.n_parameters(k) for component in self.components) + k - 1
        # As in mclust, a background counts for its weight and its volume.
        return own if self.background is None else own + 2

    def statistics(
        self, values: FloatArray, resp: Responsibilities, expected: FloatArray | None = None
    ) -> ModelStatistics:
        """Of groups of rows in a start. `expected` may hold guesses for missing values."""
        values = _filled(values, self.n_numeric, resp, expected)
        pairs = zip(self.components, self.blocks, strict=True)
        return ModelStatistics.of(
            [each.statistics(values[:, own], resp, None) for each, own in pairs]
        )

    def maximize(
        self, statistics: ModelStatistics, previous: ModelParameters | None
    ) -> ModelParameters:
        """The M-step, or DegenerateError."""
        blocks, prior = self.completed(statistics), self.prior_for(statistics)
        earlier = previous.blocks if previous else (None,) * len(blocks)
        triples = zip(self.components, blocks, earlier, strict=True)
        parameters = tuple(each.maximize(own, prior, before) for each, own, before in triples)
        if self.background is None:
            return ModelParameters(parameters)
        noise = previous.noise if previous else 0.0
        if statistics.noise is not None:
            noise = statistics.noise.sum() / statistics.total
        if noise < 0:  # momentum has overshot
            raise DegenerateError
        return ModelParameters(parameters, bounded_noise(noise))

    def completed(self, statistics: ModelStatistics) -> list[Any]:
        """Each block's statistics, with the rare columns estimated from the rows that have them.

        Plain EM fills a missing value from the old estimate, so a column moves only as fast as the
        share of rows that have it. Leaving those rows out of the column's regression reaches the
        same optimum at once (Rubin, 1974). A few of them stay in, which keeps it determined.
        """
        first, *others = statistics.blocks
        for columns, own in zip(self.rare, statistics.rare, strict=False):
            rows = len(first.weight) * self.rows_needed * self.prior.row_weight
            first = first.with_regression_from(own + first * min(rows / first.total, 1), columns)
        return [first, *others]

    def prior_for(self, statistics: ModelStatistics) -> Prior:
        """The prior, told how many of each cluster's rows have each rare or log-scaled column."""
        encoding = self.encoding
        if not statistics.rare and not encoding.log_scaled:
            return self.prior
        observed = statistics.weight[:, None].repeat(self.n_numeric, axis=1)
        for columns, own in zip(self.rare, statistics.rare, strict=False):
            observed[:, np.flatnonzero(columns)] = own.weight[:, None]
        for feature in encoding.log_scaled:
            positive = statistics.blocks[-1].counts[:, encoding.slots(feature).start + POSITIVE]
            observed[:, encoding.number_column[feature]] = positive
        return replace(self.prior, observed=observed.clip(min=0))

    def expected_log_prob(
        self, parameters: ModelParameters, statistics: ModelStatistics
    ) -> FloatArray:
        """(k,): Σ r log p(x), up to terms that no parameter changes."""
        triples = zip(self.components, parameters.blocks, statistics.blocks, strict=True)
        expected = np.asarray(sum(each.expected_log_prob(*pair) for each, *pair in triples))
        if self.background is None or statistics.noise is None:
            return expected
        expected = expected + statistics.weight * math.log1p(-parameters.noise)
        return expected + statistics.noise * math.log(parameters.noise)

    def merge_loss(
        self, statistics: ModelStatistics, parameters: ModelParameters, a: IntArray, b: IntArray
    ) -> FloatArray:
        """For each pair of clusters a and b, the Σ r log p(x) that is lost if they become one."""
        triples = zip(self.components, statistics.blocks, parameters.blocks, strict=True)
        losses = [each.merge_loss(own, block, self.prior, a, b) for each, own, block in triples]
        return np.sum(losses, axis=0)

    def expected_statistics(
        self, parameters: ModelParameters, sizes: FloatArray
    ) -> ModelStatistics:
        """What rows drawn from the mixture would give. `sizes` include each cluster's noise."""
        own = sizes * (1 - parameters.noise)
        blocks = [each.expected_statistics(block, own) for each, block in self._with(parameters)]
        return ModelStatistics.of(blocks, self.background and sizes * parameters.noise)

    def moments(self, parameters: ModelParameters) -> ColumnMoments:
        """Of the numeric columns, and then of the indicators of the encoding's slots."""
        parts = [component.moments(block) for component, block in self._with(parameters)]
        if len(parts) == 1:
            return parts[0]
        return ColumnMoments(*map(np.hstack, zip(*parts, strict=True)))

    def draw(
        self, parameters: ModelParameters, labels: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        """(n, d). A log-scaled value that is drawn as 0 also gets a meaningless logarithm."""
        if self.background is None:
            return np.hstack(
                [each.draw(block, labels, rng) for each, block in self._with(parameters)]
            )
        (model, fixed, _), noise = self.background, labels == NOISE
        rows = np.empty((len(labels), self.d))
        rows[~noise] = replace(self, background=None).draw(parameters, labels[~noise], rng)
        rows[noise] = model.draw(fixed, np.zeros(noise.sum(), np.int64), rng)
        return rows

    def condition(self, parameters: ModelParameters, values: FloatArray) -> Conditional:
        """Each of (n, d) values given the others in its row. It suits a few rows at a time."""
        triples = zip(self.components, parameters.blocks, self.blocks, strict=True)
        own = reduce(
            Conditional.times, (each.condition(p, values[:, at]) for each, p, at in triples)
        )
        if self.background is None:
            return own
        noise = self.background.model.condition(self.background.parameters, values)
        noise = replace(noise, log_density=noise.log_density + math.log(parameters.noise))
        return replace(
            own, log_density=own.log_density + math.log1p(-parameters.noise), noise=noise
        )

    def _with(self, parameters: ModelParameters) -> Iterator[tuple[Component, Any]]:
        return zip(self.components, parameters.blocks, strict=True)


def bounded_noise(share: float) -> float:
    """Never quite 0 or 1, which EM could not leave."""
    return float(min(max(share, ROUNDING), 1 - ROUNDING))


def _filled(
    values: FloatArray, n_numeric: int, resp: Responsibilities, expected: FloatArray | None
) -> FloatArray:
    """Gives each missing number the value of another row in its group (hot-deck imputation).

    Conditional means keep more of the correlations, so they serve for columns that most rows have.
    In other columns they would start a cluster far too narrow, which EM is slow to mend.
    """
    missing = np.isnan(values[:, :n_numeric])
    if not missing.any():
        return values
    values, groups, rng = values.astype(float), None, np.random.default_rng(0)
    for column in np.flatnonzero(missing.any(axis=0)):
        takers, donors = np.flatnonzero(missing[:, column]), np.flatnonzero(~missing[:, column])
        if expected is not None and (len(donors) > len(takers) or not len(donors)):
            values[takers, column] = expected[takers, column]
            continue
        groups = np.asarray(resp.argmax(axis=0)) if groups is None else groups
        donors = donors[np.argsort(groups[donors], kind="stable")]
        sizes = np.bincount(groups[donors], minlength=resp.shape[0])
        firsts, own = (np.cumsum(sizes) - sizes)[groups[takers]], sizes[groups[takers]]
        turns = rng.integers(len(donors), size=len(takers))
        chosen = np.where(own > 1, firsts + turns % np.maximum(own, 1), turns)
        values[takers, column] = values[donors[chosen], column]
    return values
