"""The batch that starts are tried on, and the partitions of it that candidates share."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from daskgmm._em.m_step import MStep
from daskgmm._families.categorical import Categorical
from daskgmm._families.family import Family
from daskgmm._families.mixture import Mixture
from daskgmm._starts.kmeans import kmeans, one_hot
from daskgmm._starts.principal import PrincipalAxes
from daskgmm._starts.relocation import relocated
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray, IntArray


class Partitioner:
    """Parts a batch of about `size` rows into groups. Only the view "raw" depends on units."""

    def __init__(self, summary: DataSummary, seed: int, size: int) -> None:
        self.summary = summary
        self.seed = seed
        self.size = size
        self.starts: dict[tuple[int, str], Mixture] = {}  # by k and family, for relatives to share
        self._partitions: dict[Hashable, IntArray] = {}

    def rng(self, *purpose: Hashable) -> np.random.Generator:
        """A stream that depends on what it is for, and not on which runs came before."""
        return np.random.default_rng((self.seed, zlib.crc32(repr(purpose).encode())))

    @cached_property
    def batch(self) -> Sample:
        return self.summary.batch(self.size, self.rng("batch"))

    @cached_property
    def values(self) -> FloatArray:
        """The batch with means in its numeric holes, which is good enough to start from."""
        if not self.batch.rows.has_holes:
            return self.batch.values
        means = self.summary.columns.mean.copy()
        means[self._n_numeric :] = np.nan
        return np.where(np.isnan(self.batch.values), means, self.batch.values)

    def release(self) -> None:
        """The batch is drawn again, the same, if it is needed."""
        for name in "batch", "values", "_axes":
            vars(self).pop(name, None)

    def units(self, family: Family) -> FloatArray:
        """What each coordinate is divided by, where distances between rows are needed."""
        return family.units(self.summary.whole.scales.local)

    def points(self, values: FloatArray, units: FloatArray) -> FloatArray:
        """The numeric columns, about their middle."""
        points = values[:, : self._n_numeric] - self._middle
        points /= units[: self._n_numeric]
        return points

    def view(self, name: str) -> FloatArray:
        """The batch as k-means should see it: "raw", "scaled", "modes" or "standard".

        Of a table with coded columns, "numbers" and "levels" show one part alone.
        """
        encoding = self.summary.encoding
        if encoding.is_plain or name == "numbers":
            return self._numeric_view(name)
        levels = Categorical(encoding).coordinates(self.values[:, self._n_numeric :])
        if name == "levels" or not self._n_numeric:
            return levels
        return np.hstack([self._numeric_view(name), levels])

    def _numeric_view(self, name: str) -> FloatArray:
        whole = self.summary.whole.numeric
        units = whole.mode_scales if name == "modes" else whole.scales.local
        if name == "raw":
            units = np.full_like(units, units.max())
        elif name == "standard":
            spread = np.sqrt(whole.scales.bulk_variance(whole.columns))
            units = np.where(spread > 0, spread, units)
        return self.points(self.values, units)

    def kmeans(
        self, view: str, k: int, max_steps: int, attempt: int = 0, spread: bool = True
    ) -> IntArray:
        """Each row's cell."""
        if (key := (view, k, max_steps, attempt, spread)) not in self._partitions:
            rng = self.rng(view, k, attempt)
            self._partitions[key] = kmeans(
                self.view(view), self.batch.weights, k, rng, max_steps, spread
            )
        return self._partitions[key]

    def on_principal_axes(self, k: int, attempt: int = 0) -> IntArray:
        """Each row's group, by its numeric columns."""
        if (key := ("principal", k, attempt)) not in self._partitions:
            self._partitions[key] = self._axes.partition(k, self.rng(*key))
        return self._partitions[key]

    def relocated(self, view: str, labels: IntArray, k: int) -> IntArray:
        """The cells, after moving centres to the clusters that k-means missed."""
        rng = self.rng("relocation", view, k)
        return relocated(self.view(view), self.batch.weights, labels, k, rng)

    def mixture(self, m_step: MStep, labels: IntArray, k: int) -> Mixture:
        """With a component for each of k groups of the batch."""
        return m_step.update_from(self.values, one_hot(labels, k, self.batch.weights))

    @property
    def _n_numeric(self) -> int:
        return self.summary.encoding.n_numeric

    @cached_property
    def _axes(self) -> PrincipalAxes:
        scales = self.summary.whole.scales
        rows = replace(self.batch, values=self.values[:, : self._n_numeric])
        return PrincipalAxes(rows, scales.local, scales.steps_at(self._middle[None]).ravel())

    @cached_property
    def _middle(self) -> FloatArray:
        some = self.values[:: len(self.values) // 256 + 1, : self._n_numeric]
        return np.sort(some, axis=0)[len(some) // 2]
