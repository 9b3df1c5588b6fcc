"""The E-step of normal components: compiled for large work, and in NumPy for a few rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from daskgmm._components.component import Posterior
from daskgmm._components.normal.conditioning import Completion, Normals
from daskgmm._components.normal.patterns import Patterns
from daskgmm._kernels.launch import BaseKernel, exact_margin
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._kernels.softmax import softmax
from daskgmm._types import FloatArray, IntArray, Rows


@dataclass(frozen=True)
class CompiledSweep:
    """It keeps no responsibilities unless it is asked for them."""

    offsets: FloatArray  # (k,)
    normals: Normals

    @property
    def in_numpy(self) -> NumpySweep:
        return NumpySweep(self.offsets, self.normals)

    def evaluate(
        self, rows: Rows, lookup: Lookup, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior:
        swept = self._kernel(
            rows, moments=statistics, scores=scores, proba=proba, rough=rough, lookup=lookup
        )
        sums = swept.weight, swept.first, swept.second
        found = self.normals.statistics(*sums) if statistics else None
        by_row = swept.log_density, swept.labels, swept.proba, swept.missing_entropy
        return Posterior(swept.log_likelihood, swept.entropy, found, *by_row)

    def labels(self, rows: Rows) -> IntArray:
        return self._kernel.labels(rows)

    def expectations(self, rows: Rows, lookup: Lookup) -> FloatArray:
        return self._kernel(Rows(rows.values, None, True), impute=True, lookup=lookup).imputed

    @cached_property
    def _kernel(self) -> BaseKernel:
        return self.normals.kernel(self.offsets + self.normals.log_peaks)


@dataclass(frozen=True)
class NumpySweep:
    """For a few rows with missing values. It holds a completed copy of them for each cluster."""

    offsets: FloatArray  # (k,)
    normals: Normals

    @property
    def in_numpy(self) -> NumpySweep:
        return self

    def evaluate(
        self, rows: Rows, lookup: Lookup, statistics: bool, scores: bool, proba: bool, rough: bool
    ) -> Posterior:
        (given, joint), weights = self._joint(rows, lookup), rows.explicit_weights()
        labels = joint.argmax(axis=0) if scores or proba else np.empty(0, np.int64)
        log_density, entropy, resp = softmax(joint, np.ones(len(rows)))
        unit_offset = (resp * given.entropy).sum(axis=0) if scores or proba else 0.0
        resp *= weights
        lookup.add_counts(resp.T)
        found = None
        if statistics:
            weighted = given.centred * resp[:, None]
            scatter = self.normals.scatter(given, resp, weighted)
            found = self.normals.statistics(resp.sum(axis=1), weighted.sum(axis=2), scatter)
        totals = float(weights @ log_density), float(weights @ entropy)
        return Posterior(*totals, found, log_density, labels, resp.T, unit_offset)

    def labels(self, rows: Rows) -> IntArray:
        return self._joint(rows, NO_LOOKUP)[1].argmax(axis=0)

    def expectations(self, rows: Rows, lookup: Lookup) -> FloatArray:
        given, joint = self._joint(rows, lookup)
        resp = softmax(joint, np.ones(len(rows)))[2]
        return resp.T @ self.normals.means + np.einsum("kn,kdn->nd", resp, given.centred)

    def _joint(self, rows: Rows, lookup: Lookup) -> tuple[Completion, FloatArray]:
        """The completed rows, and their (k, n) log joint densities."""
        cells, k = np.ascontiguousarray(rows.values.T, float), len(self.offsets)
        missing = np.isnan(cells)
        patterns = _patterns(missing.tobytes(), cells.shape, k, self.normals.n_factors)
        given = self.normals.complete(cells, patterns)
        joint = given.log_density + self.offsets[:, None]
        joint += np.transpose(lookup.log_probs(k))
        # The kernels drop these pairs, and a result should not depend on the size of the call.
        floors = joint.max(axis=0) - np.where(missing.any(axis=0), exact_margin(k), np.inf)
        return given, np.where(joint < floors, -np.inf, joint)


@lru_cache(maxsize=8)
def _patterns(missing: bytes, shape: tuple[int, int], k: int, n_factors: int | None) -> Patterns:
    """EM comes back to the same rows at every step, so it sorts them only once."""
    return Patterns.of(np.frombuffer(missing, bool).reshape(shape), k, n_factors)
