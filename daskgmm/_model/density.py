"""The E-step: what a model with given parameters says of some rows.

Small work runs in NumPy, on each component's `log_prob` and `statistics`. Large work runs on the
first component's compiled sweep, which looks up what the other components say of each row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from daskgmm._components.categorical.counts import LevelCounts
from daskgmm._components.component import Component, LevelTable, Posterior, Sweep
from daskgmm._components.conditional import Conditional
from daskgmm._components.prior import Prior
from daskgmm._kernels.levels import NO_LOOKUP, Lookup, padded
from daskgmm._kernels.softmax import softmax
from daskgmm._model.model import Model
from daskgmm._model.values import ModelParameters, ModelStatistics
from daskgmm._types import LAST_DIGITS, NOISE, PIECE_VALUES, FloatArray, IntArray, Rows

# Up to this many rows × clusters × columns, NumPy takes under a millisecond for an E-step.
# Compiling takes seconds in a new environment, which such work would never repay.
SMALL_WORK = 2**16
_NO_LABELS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Density:
    """Σⱼ exp(offsetⱼ) p(x | θⱼ), and any background. The offsets are usually the log weights."""

    model: Model
    offsets: FloatArray  # (k,): for a row that is known not to be noise
    parameters: ModelParameters

    def __reduce__(self) -> tuple[type[Density], tuple[object, ...]]:
        # Workers need neither the prior nor what is cached.
        return type(self), (replace(self.model, prior=Prior()), self.offsets, self.parameters)

    def evaluate(
        self,
        rows: Rows,
        *,
        statistics: bool = False,
        scores: bool = False,
        proba: bool = False,
        rough: bool = False,
    ) -> Posterior:
        """The flags say what is wanted. `rough` allows errors of about 0.01 in a log density."""
        if self.model.background is None:
            found = self._of_clusters(rows, statistics, scores, proba, rough)
        else:
            found = self._with_background(rows, statistics, proba, rough)
        return found if self.model.encoding.is_plain else self._in_own_units(found, rows)

    @cached_property
    def foreground(self) -> Density:
        """Without the background, under which all far rows score alike."""
        if self.model.background is None:
            return self
        offsets = self.offsets + math.log1p(-self.parameters.noise)
        parameters = ModelParameters(self.parameters.blocks)
        return Density(replace(self.model, background=None), offsets, parameters)

    def only(self, clusters: np.ndarray) -> Density:
        return Density(self.model, self.offsets[clusters], self.parameters[clusters])

    def log_density(self, rows: Rows) -> FloatArray:
        return self.evaluate(rows, scores=True).log_density

    def labels(self, rows: Rows) -> IntArray:
        if self.model.background is None:
            if (sweep := self._sweep_for(rows)) is None:
                return self.log_joint(rows).argmax(axis=0)
            if len(self.model.components) == 1 and rows.offsets is None:
                return sweep.labels(rows)
        return self.evaluate(rows, scores=True).labels

    def unit_free_score(self, rows: Rows) -> FloatArray:
        return self.evaluate(rows, scores=True).unit_free_score

    def responsibilities(self, rows: Rows) -> FloatArray:
        """(k, n), without the rows' weights."""
        return np.ascontiguousarray(self.evaluate(replace(rows, weights=None), proba=True).proba.T)

    def condition(self, values: FloatArray) -> Conditional:
        return self.model.condition(self.parameters, values)

    def impute(self, rows: Rows) -> FloatArray:
        """The rows' values, with its conditional mean for each missing number. Codes stay."""
        if not rows.has_missing:
            return rows.values
        values, first = np.array(rows.values, float), self.model.blocks[0]
        numbers = values[:, first]
        incomplete = np.flatnonzero(np.isnan(numbers @ np.zeros(first.stop)))  # faster than any()
        if len(incomplete):
            own = Rows(values[incomplete], None, True)
            known = own.values[:, first]
            numbers[incomplete] = np.where(np.isnan(known), self._expectations(own), known)
        return values

    def expected_log_joint(self, statistics: ModelStatistics) -> float:
        """EM's Q: Σⱼ Σ r (offsetⱼ + log p(x | θⱼ))."""
        present = self.offsets > -np.inf
        expected = self.model.expected_log_prob(self.parameters, statistics)
        return float(statistics.weight[present] @ self.offsets[present] + expected.sum())

    def log_joint(self, rows: Rows) -> FloatArray:
        """(k, n), in NumPy: each cluster's offset plus its log density at each row."""
        joint = self.offsets[:, None]
        for component, parameters, columns in self._blocks():
            joint = joint + component.log_prob(parameters, rows.values[..., columns])
        return joint if rows.offsets is None else joint + rows.offsets.T

    def statistics_given(self, rows: Rows, resp: FloatArray) -> ModelStatistics:
        """In NumPy, from the (k, n) weighted responsibilities that this density gave."""
        return ModelStatistics.of(
            [each.statistics(rows.values[..., at], resp, own) for each, own, at in self._blocks()]
        )

    def log_jacobian(self, rows: Rows) -> FloatArray:
        """(n,): the density of a log-scaled x is that of log x, divided by x."""
        encoding = self.model.encoding
        logs = (rows.values[:, encoding.number_column[each]] for each in encoding.log_scaled)
        return -sum((np.where(np.isnan(each), 0.0, each) for each in logs), np.zeros(len(rows)))

    def _blocks(self) -> Iterator[tuple[Component, Any, slice]]:
        return zip(self.model.components, self.parameters.blocks, self.model.blocks, strict=True)

    @cached_property
    def _compiled(self) -> list[Any]:
        pairs = zip(self.model.components, self.parameters.blocks, strict=True)
        return [component.compile(self.offsets, block) for component, block in pairs]

    def _sweep_for(self, rows: Rows) -> Sweep | None:
        """The first component's. Small work needs it only for missing numbers, and in NumPy."""
        model, small = self.model, self.model.small
        if small is None:
            small = len(rows) * len(self.offsets) * model.d <= SMALL_WORK
        if small and not (rows.has_missing and np.isnan(rows.values[:, model.blocks[0]]).any()):
            return None
        if (sweep := self._compiled[0]) is None or isinstance(sweep, LevelTable):
            return None
        return sweep.in_numpy if small else sweep

    def _of_clusters(
        self, rows: Rows, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior:
        if (sweep := self._sweep_for(rows)) is None:
            found = self._in_numpy(rows, statistics, scores or proba)
        else:
            found = self._swept(sweep, rows, statistics, scores, proba, rough)
        if not (statistics and self.model.rare):
            return found
        rare, sweep = [], sweep or self._compiled[0].in_numpy
        for columns in self.model.rare:
            rows = rows[np.flatnonzero(~np.isnan(rows.values[:, np.flatnonzero(columns)]).all(1))]
            rare.append(self._swept(sweep, rows, True, False, False, rough))
        own = [each.statistics.blocks[0] for each in rare]
        return replace(found, statistics=ModelStatistics.of(found.statistics.blocks, rare=own))

    def _in_numpy(self, rows: Rows, statistics: bool, labels: bool) -> Posterior:
        joint, weights = self.log_joint(rows), rows.explicit_weights()
        likeliest = joint.argmax(axis=0) if labels else _NO_LABELS
        log_density, doubt, resp = softmax(joint, weights)
        totals = self.statistics_given(rows, resp) if statistics else None
        sums = float(weights @ log_density), float(weights @ doubt)
        return Posterior(*sums, totals, log_density, likeliest, resp.T)

    def _swept(
        self, sweep: Sweep, rows: Rows, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior:
        model, k = self.model, len(self.offsets)
        first, lookup = self._split(rows, counted=statistics)
        needs_resp = statistics and None in self._compiled
        found = sweep.evaluate(first, lookup, statistics, scores, proba or needs_resp, rough)
        if not statistics:
            return found
        blocks = [found.statistics]
        for index, compiled in enumerate(self._compiled[1:], start=1):
            if compiled is None:
                given = (
                    rows.values[:, model.blocks[index]],
                    found.proba.T,
                    self.parameters.blocks[index],
                )
                blocks.append(model.components[index].statistics(*given))
            else:
                counts = lookup.tables.counts[: len(compiled.log_proba) - 1, :k].T
                blocks.append(LevelCounts(found.statistics.weight, counts))
        return replace(found, statistics=ModelStatistics.of(blocks))

    def _split(self, rows: Rows, counted: bool) -> tuple[Rows, Lookup]:
        """The first block of the rows, and a lookup of everything else that is known about them."""
        model, by_row = self.model, rows.offsets
        if len(model.components) == 1 and by_row is None:
            return rows, NO_LOOKUP
        codes, table = np.empty((len(rows), 0)), padded(np.empty((len(self.offsets), 0)))
        for index, compiled in enumerate(self._compiled[1:], start=1):
            values = rows.values[:, model.blocks[index]]
            if compiled is None:
                own = model.components[index].log_prob(self.parameters.blocks[index], values).T
                by_row = own if by_row is None else by_row + own
            else:
                codes, table = values, compiled.log_proba
        lookup, numbers = Lookup.of(codes, table, counted), rows.values[:, model.blocks[0]]
        if by_row is not None:
            lookup = lookup._replace(offsets=by_row)
        incomplete = rows.has_missing and bool(np.isnan(numbers).any())
        return Rows(numbers, rows.weights, incomplete), lookup

    def _expectations(self, rows: Rows) -> FloatArray:
        """For each missing value in the first block, its mean given the rest of its row."""
        if (sweep := self._sweep_for(rows)) is None:
            raise ValueError(f"{self.model.name} components cannot fill missing values.")
        own = sweep.expectations(*self._split(rows, counted=False))
        if (background := self.model.background) is None:
            return own
        noise = self._with_background(rows, False, False, False).noise
        assert noise is not None
        centre = background.model.moments(background.parameters).means[0, : own.shape[1]]
        return own * (1 - noise[:, None]) + np.outer(noise, centre)

    def _with_background(self, rows: Rows, statistics: bool, proba: bool, rough: bool) -> Posterior:
        """Scores the rows, then sums them with each weight times the chance of not being noise."""
        weights, (level, noise_offset) = rows.explicit_weights(), self._background_scores(rows)
        own, own_offset, best, labels, shares = self._foreground_scores(rows, proba, rough)
        log_density = np.logaddexp(own, level)
        signal, noise = np.exp(own - log_density), np.exp(level - log_density)
        best *= signal
        totals = None
        if statistics:
            thinned, kept = replace(rows, weights=weights * signal), signal > LAST_DIGITS
            thinned = thinned if kept.all() else thinned[kept]
            totals = self.foreground._of_clusters(thinned, True, False, False, rough).statistics
            parts = np.exp(self.offsets - self.offsets.max())
            totals = replace(totals, noise=parts / parts.sum() * (weights @ noise))
        return Posterior(
            log_likelihood=float(weights @ log_density),
            entropy=-float(weights @ np.log(np.maximum(best, noise))),
            statistics=totals,
            log_density=log_density,
            labels=np.where(noise > best, NOISE, labels),
            proba=shares * (weights * signal)[:, None] if proba else shares,
            unit_offset=signal * own_offset + noise * noise_offset if rows.has_missing else 0.0,
            noise=weights * noise,
        )

    def _background_scores(self, rows: Rows) -> tuple[FloatArray, FloatArray | float]:
        """(n,): the log joint density with the background, and its offset for missing numbers."""
        assert self.model.background is not None
        model, fixed, _ = self.model.background
        triples = zip(model.components, fixed.blocks, model.blocks, strict=True)
        numbers, *others = (each.log_prob(own, rows.values[:, at])[0] for each, own, at in triples)
        complete = model.components[0].log_prob(fixed.blocks[0], np.zeros((1, model.n_numeric)))
        return sum(others, numbers + math.log(self.parameters.noise)), numbers - complete[0]

    def _foreground_scores(self, rows: Rows, proba: bool, rough: bool) -> tuple[np.ndarray, ...]:
        """Among the clusters: log density, unit offset, top probability, label, probabilities."""
        n, k = len(rows), len(self.offsets)
        log_density, unit_offset, best = np.empty((3, n))
        labels, shares = np.empty(n, np.int64), np.empty((n if proba else 0, k))
        step, unweighted = PIECE_VALUES // k + 1, replace(rows, weights=None)
        for start in range(0, n, step):
            at = slice(start, start + step)
            found = self.foreground._of_clusters(unweighted[at], False, False, True, rough)
            log_density[at], unit_offset[at] = found.log_density, found.unit_offset
            labels[at], best[at] = (
                found.labels,
                found.proba[np.arange(len(found.labels)), found.labels],
            )
            if proba:
                shares[at] = found.proba
        return log_density, unit_offset, best, labels, shares

    def _in_own_units(self, found: Posterior, rows: Rows) -> Posterior:
        encoding = self.model.encoding
        if len(found.log_density) and (lifts := encoding.slot_table.lifts).any():
            lifted = lifts[encoding.slot_table.of(rows.values[:, self.model.n_numeric :])].sum(
                axis=1
            )
            found = replace(found, unit_offset=found.unit_offset - lifted)
        if not encoding.log_scaled:
            return found
        log_jacobian = self.log_jacobian(rows)
        total = found.log_likelihood + float((rows.explicit_weights() * log_jacobian).sum())
        if not len(found.log_density):
            return replace(found, log_likelihood=total)
        log_density, unit_offset = (
            found.log_density + log_jacobian,
            found.unit_offset + log_jacobian,
        )
        return replace(
            found, log_likelihood=total, log_density=log_density, unit_offset=unit_offset
        )
