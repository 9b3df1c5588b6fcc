"""The batch that starts are tried on, and the partitions of it that candidates share."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from daskgmm._em.m_step import MStep
from daskgmm._model.mixture import Mixture
from daskgmm._starts.kmeans import KMEANS_STEPS, kmeans, membership
from daskgmm._starts.principal import PrincipalAxes
from daskgmm._starts.relocation import relocated
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray, IntArray

# A row's sparseness is its distance to a near neighbour among some landmark rows.
_LANDMARKS = 1024  # more would resolve smaller clusters, and take longer
_NEIGHBOUR = 6  # the distance to a nearer one would be more a matter of chance


class Partitioner:
    """Splits a batch of about `size` rows into groups. Only the view "raw" depends on units."""

    def __init__(self, summary: DataSummary, seed: int, size: int) -> None:
        self.summary = summary
        self.seed = seed
        self.size = size
        self.starts: dict[tuple[int, str], Mixture] = {}  # by k and the model's name
        self._partitions: dict[Hashable, IntArray] = {}
        self._trimmed = {0.0: self}
        self._n_numeric = summary.encoding.n_numeric

    def rng(self, *purpose: Hashable) -> np.random.Generator:
        """Random numbers that depend on what they are for, and not on which runs came before."""
        return np.random.default_rng((self.seed, zlib.crc32(repr(purpose).encode())))

    @cached_property
    def batch(self) -> Sample:
        """A class may have no value in a numeric column. It then starts at the mean of all."""
        batch = self.summary.batch(self.size, self.rng("batch"))
        if not (is_empty := self.summary.columns.weight == 0)[: self._n_numeric].any():
            return batch
        is_empty[self._n_numeric :] = False
        return replace(batch, values=np.where(is_empty, self.summary.columns.mean, batch.values))

    def release(self) -> None:
        """Frees the rows. The same batch is drawn again if it is needed."""
        for name in "batch", "_axes":
            vars(self).pop(name, None)
        self._trimmed = {}

    def without_sparsest(self, share: float) -> Partitioner:
        """For the batch without this share of its weight, from where its rows lie sparsest."""
        if share and share not in self._trimmed:
            order = self._densest_first
            weights = self.batch.weights[order]
            kept = np.cumsum(weights) - weights < (1 - share) * self.batch.weight
            self._trimmed[share] = Partitioner(self.summary, self.seed, self.size)
            self._trimmed[share].batch = self.batch[np.sort(order[kept])]
        return self._trimmed[share] if share else self

    def view(self, name: str, values: FloatArray | None = None) -> FloatArray:
        """The batch, or other rows, as k-means should see them.

        The numeric columns are "raw", "scaled" by their scales, in the width of their "modes", or
        in "standard" deviations. "numbers" and "levels" show one kind of column alone.
        """
        values, summary = self.batch.values if values is None else values, self.summary
        if name != "levels":
            points = self.points(values, self._units(name))
            if summary.encoding.is_plain or name == "numbers":
                return points
        levels = (
            summary.encoding.slot_table.indicators(values[:, self._n_numeric :])
            @ summary.level_axes
        )
        return levels if name == "levels" else np.hstack([points, levels])

    def points(self, values: FloatArray, units: FloatArray) -> FloatArray:
        """The numeric columns about their medians, which is also where a missing value lies."""
        points = values[:, : self._n_numeric] - self._medians
        points /= units
        return np.nan_to_num(points, copy=False) if self.summary.sample.rows.has_missing else points

    def kmeans(
        self,
        view: str,
        k: int,
        attempt: int = 0,
        spread: bool = True,
        max_steps: int = KMEANS_STEPS,
    ) -> IntArray:
        """Each row's cell."""
        if (key := (view, k, max_steps, attempt, spread)) not in self._partitions:
            points, rng = self.view(view), self.rng(view, k, attempt)
            if view == "levels":  # k clusters span fewer than k axes, and the others are noise
                points = np.ascontiguousarray(points[:, :k])
            weights, mapper = self.batch.weights, self.batch.mapper
            self._partitions[key] = kmeans(points, weights, k, rng, max_steps, spread, mapper)
        return self._partitions[key]

    def on_principal_axes(self, k: int, small: bool | None) -> IntArray:
        """Each row's group, by its numeric columns. A `small` fit compiles nothing for it."""
        if (key := ("principal", k)) not in self._partitions:
            self._partitions[key] = self._axes.partition(k, small, self.rng(*key))
        return self._partitions[key]

    def relocated(self, view: str, labels: IntArray, k: int) -> IntArray:
        """The cells, after moving centres to the clusters that k-means missed."""
        rng = self.rng("relocation", view, k)
        return relocated(self.view(view), self.batch.weights, labels, k, rng, self.batch.mapper)

    def mixture(self, m_step: MStep, labels: IntArray, k: int) -> Mixture:
        """With a cluster for each of k groups of the batch."""
        return m_step.update_from(
            self.batch.values, membership(labels, k, self.batch.weights, self.summary.d)
        )

    def _units(self, view: str) -> FloatArray:
        whole = self.summary.whole
        scales = whole.mode_scales if view == "modes" else whole.types.scale
        if view == "standard":
            return np.where(whole.bulk_variance > 0, np.sqrt(whole.bulk_variance), scales)
        return np.full_like(scales, scales.max(initial=0)) if view == "raw" else scales

    @cached_property
    def _axes(self) -> PrincipalAxes:
        types = self.summary.whole.types
        rows = replace(self.batch, values=self.points(self.batch.values, types.scale))
        steps = types.steps_at(self._medians[None]).ravel() / types.scale
        return PrincipalAxes(rows, steps)

    @cached_property
    def _medians(self) -> FloatArray:
        """Of a few of the batch's rows. A column that none of those has takes its mean."""
        values = self.batch.values
        ordered = np.sort(
            values[:: len(values) // 256 + 1, : self._n_numeric], axis=0
        )  # NaN is last
        medians = ordered[(~np.isnan(ordered)).sum(axis=0) // 2, np.arange(self._n_numeric)]
        return np.where(np.isnan(medians), self.summary.columns.mean[: self._n_numeric], medians)

    @cached_property
    def _densest_first(self) -> IntArray:
        batch, points = self.batch, self.view("standard")
        # Rows count by their weights, so a heavy one is its own neighbour many times.
        size = int(min(_LANDMARKS, max(batch.counts.sum(), len(batch))))
        places = (np.arange(size) + 0.5) / size * batch.weight
        landmarks = points[np.searchsorted(np.cumsum(batch.weights), places)]
        norms, nth, squares = (landmarks**2).sum(axis=1), min(_NEIGHBOUR, size - 1), []
        for some in np.array_split(points, len(points) // _LANDMARKS + 1):
            nearby = np.partition(norms - 2 * some @ landmarks.T, nth, axis=1)[:, nth]
            squares.append(nearby + (some**2).sum(axis=1))
        return np.argsort(np.concatenate(squares), kind="stable")
