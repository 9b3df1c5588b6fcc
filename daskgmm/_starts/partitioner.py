"""The small sample that starts are tried on, and the partitions that runs share."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from daskgmm._em.m_step import MStep
from daskgmm._families.family import Density
from daskgmm._families.floor import OWN_SHARE, SCALE_SHARE
from daskgmm._families.mixture import Mixture
from daskgmm._starts.kmeans import kmeans, one_hot
from daskgmm._starts.merging import apply_merges, merge_pairs
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray

SMALL_ROWS = 6000
_RESPONSIBILITIES = 2**24  # the most that a start may hold at once


class Partitioner:
    """Ways to part a summary's rows into k groups, as (k, n) responsibilities for `self.small`."""

    def __init__(self, summary: DataSummary, seed: int, most_components: int) -> None:
        self.summary = summary
        self.seed = seed
        rows = max(SMALL_ROWS, most_components * max(150, 5 * summary.d))
        self.size = max(min(rows, _RESPONSIBILITIES // most_components), 4 * most_components)
        self._memo: dict[Hashable, Any] = {}

    def rng(self, *purpose: Hashable) -> np.random.Generator:
        """A stream that depends on what it is for, and not on which runs came before."""
        return np.random.default_rng((self.seed, zlib.crc32(repr(purpose).encode())))

    @cached_property
    def small(self) -> Sample:
        return self.summary.sample.thin(self.size, self.rng("thin"))

    @cached_property
    def values(self) -> FloatArray:
        """The small sample with column means in its holes, which is good enough to start from."""
        return np.where(np.isnan(self.small.values), self.summary.columns.mean, self.small.values)

    def mixture(self, m_step: MStep, resp: FloatArray) -> Mixture:
        return m_step.update_from(self.values, resp * self.small.weights)

    def scaled(self, values: FloatArray) -> FloatArray:
        """The columns that vary, in units of their local scale."""
        return ((values - self._middle) / self.summary.scales.local)[:, self._varying]

    def raw(self, values: FloatArray) -> FloatArray:
        """All columns in their own units, but for one common factor."""
        return (values - self._middle) / self.summary.scales.local.max()

    def view(self, name: str) -> FloatArray:
        """The small sample as k-means should see it. Only "raw" depends on units."""
        if name == "raw":
            return self.raw(self.values)
        scaled = self.scaled(self.values)
        if name == "standard":
            scales = self.summary.scales
            spread = np.sqrt(scales.bulk_variance(self.summary.columns)) / scales.local
            return scaled / np.where(spread > 0, spread, 1)[self._varying]
        if name == "scaled" or scaled.shape[1] > min(len(scaled) / 2, 256):
            return scaled
        bulk = scaled - np.average(scaled, axis=0, weights=self.small.weights)
        covariance = bulk.T @ (bulk * self.small.weights[:, None]) / self.small.weight
        covariance += np.diag(1e3 * OWN_SHARE * covariance.diagonal() + SCALE_SHARE)
        return scaled @ np.linalg.inv(np.linalg.cholesky(covariance)).T

    def kmeans(self, view: str, k: int, attempt: int = 0, max_steps: int = 20) -> FloatArray:
        def compute() -> np.ndarray:
            rng = self.rng(view, k, attempt)
            return kmeans(self.view(view), self.small.weights, k, rng, max_steps)

        return one_hot(self._remember((view, k, attempt, max_steps), compute), k)

    def merged_cells(self, view: str, k: int, dense: bool, attempt: int = 0) -> FloatArray | None:
        """Many k-means cells, merged down to k. Rows with the most holes are left out."""
        holes = np.isnan(self.small.values).sum(axis=1)
        used = holes <= np.quantile(holes, 0.25)
        n_cells = min(-(-max(3 * k, k + 20) // 10) * 10, k + 100, used.sum() // 4)
        if n_cells <= k:
            return None

        def find_cells() -> np.ndarray:
            labels, rng = np.full(len(used), -1), self.rng("cells", view, n_cells, attempt)
            found = kmeans(self.view(view)[used], self.small.weights[used], n_cells, rng, 4)
            labels[used] = np.unique(found, return_inverse=True)[1]
            return labels

        labels = self._remember(("cells", view, n_cells, attempt), find_cells)
        cells = one_hot(labels, labels.max() + 1)
        key = "merges", view, n_cells, attempt, dense
        pairs = self._remember(key, lambda: self.merges(self.small, self.values, cells, dense))
        return apply_merges(cells, pairs[: len(cells) - k]) if len(cells) >= k else None

    def merges(
        self,
        sample: Sample,
        values: FloatArray,
        resp: FloatArray,
        dense: bool,
        keep: int = 1,
        shared: bool = False,
    ) -> list[tuple[int, int]]:
        """The merges that leave `keep` groups."""
        points, scales = self.scaled(values), self.summary.scales
        dense = dense and sample.counts.sum() > 2 * len(resp) * points.shape[1]
        grid = (np.minimum(scales.step / 2 / scales.local, 1) ** 2)[self._varying]
        counted = resp * (sample.weights * (sample.counts.sum() / sample.weight))
        return list(islice(merge_pairs(points, counted, dense, shared, grid), len(resp) - keep))

    def merge_one_pair(
        self, sample: Sample, values: FloatArray, resp: FloatArray, family: Any
    ) -> FloatArray:
        return apply_merges(
            resp, self.merges(sample, values, resp, family.model.dense, len(resp) - 1)
        )

    def focus(self, sample: Sample, density: Density) -> Sample:
        """A small sample that holds all the rows of `sample` that the density explains worst."""
        if len(sample) <= 1.4 * self.size:
            return sample
        swept, n_worst = density.evaluate(sample.rows, scores=True), self.size // 12
        scores, labels = swept.unit_free_score, swept.labels
        cutoff = np.partition(scores, n_worst)[n_worst]
        # Each component gets rows, however light it is.
        shares = np.bincount(labels, sample.weights)[labels] / sample.weight
        boost = np.maximum(0.2 / len(density.offsets) / shares, 1)
        rest = scores >= cutoff
        return sample[~rest] + sample[rest].thin(self.size, self.rng("focus"), boost[rest])

    @cached_property
    def _middle(self) -> FloatArray:
        return np.quantile(self.values, 0.5, axis=0, method="lower")

    @cached_property
    def _varying(self) -> np.ndarray:
        constant = self.summary.columns.constant
        return np.flatnonzero(~constant | constant.all())

    def _remember(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]
