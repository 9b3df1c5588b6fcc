"""Gaussian components of one covariance structure."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from daskgmm._components.component import ColumnMoments, Component, Cost, Responsibilities
from daskgmm._components.conditional import Conditional
from daskgmm._components.gaussian.codec import GaussianCodec
from daskgmm._components.gaussian.covariance import CovarianceStructure
from daskgmm._components.gaussian.moments import Moments
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._components.gaussian.regularization import regularized
from daskgmm._components.normal.sweep import CompiledSweep
from daskgmm._components.prior import Prior
from daskgmm._kernels.launch import weighted_moments
from daskgmm._types import SUM_ERROR, FloatArray, IntArray


@dataclass(frozen=True)
class Gaussian(Component):
    structure: CovarianceStructure
    name: str  # its `covariance_type`

    codec = GaussianCodec()

    @property
    def is_separable(self) -> bool:  # type: ignore[override]
        return not self.structure.shared

    def log_prob(self, parameters: GaussianParameters, values: FloatArray) -> FloatArray:
        """Of complete rows. The sweep from `compile` takes missing values too."""
        whitened = self.structure.whiten(parameters.factors, _centred(values, parameters.means))
        log_prob = np.einsum("kdn,kdn->kn", whitened, whitened)
        log_prob *= -0.5
        log_prob += parameters.log_peaks[:, None]
        return log_prob

    def statistics(
        self, values: FloatArray, resp: Responsibilities, parameters: GaussianParameters | None
    ) -> Moments:
        structure = self.structure
        # Sums about a real row stay small, and are exactly 0 in a constant column.
        centres = values[_heaviest_rows(resp)] if parameters is None else parameters.means
        if isinstance(resp, csr_array):
            sums = weighted_moments(structure.form, values, resp, centres)
            return Moments(*sums, centres, structure)
        centred = _centred(values, centres)
        weighted = centred * resp[:, None, :]
        scatter = structure.summed_outer(weighted, centred)
        return Moments(resp.sum(axis=1), weighted.sum(axis=2), scatter, centres, structure)

    def maximize(
        self, statistics: Moments, prior: Prior, previous: GaussianParameters | None
    ) -> GaussianParameters:
        """μ = Σ r x / Σ r, and Σ = S / Σ r with the prior."""
        centred = statistics.centred()
        sizes, means = centred.weight, centred.centre
        covariances = self.structure.estimate(centred.second, sizes)
        del centred  # a wide scatter takes as much memory as the model
        return regularized(self.structure, prior, sizes, means, covariances)

    def expected_log_prob(self, parameters: GaussianParameters, statistics: Moments) -> FloatArray:
        """w log p(μ) - ½ tr(Σ⁻¹S), with S about μ. A pooled trace is shared out evenly."""
        weight, scatter = statistics.weight, statistics.about(parameters.means).second
        products = self.structure.square(parameters.factors) * scatter
        traces = products.reshape(len(products), -1).sum(axis=1)
        if self.structure.shared:
            traces = np.full(len(weight), traces[0] / len(weight))
        return weight * parameters.log_peaks - traces / 2

    def n_parameters(self, k: int) -> int:
        return k * self.d + self.structure.n_parameters(k, self.d)

    def moments(self, parameters: GaussianParameters) -> ColumnMoments:
        conditional = self.structure.conditional_variances(parameters.factors)
        return ColumnMoments(
            parameters.means, parameters.variances, parameters.for_each_column(conditional)
        )

    def draw(
        self, parameters: GaussianParameters, labels: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        structure, rows = self.structure, rng.standard_normal((len(labels), self.d))
        for j, mean in enumerate(parameters.means):
            own, covariance = labels == j, parameters.covariances[0 if structure.shared else j]
            rows[own] = mean + structure.colour(rows[own], covariance)
        return rows

    def cost(self, k: int) -> Cost:
        n_values = self.structure.n_values(k, self.d)
        return Cost(n_values, n_values, self.structure.rows_needed(self.d))

    def merge_loss(
        self,
        statistics: Moments,
        parameters: GaussianParameters,
        prior: Prior,
        a: IntArray,
        b: IntArray,
    ) -> FloatArray:
        """½ (n log|Σ| - nₐ log|Σₐ| - n_b log|Σ_b|), from covariances that have had their prior."""
        structure, d, sizes = self.structure, self.d, statistics.nonzero_weight
        gaps, both = parameters.means[a] - parameters.means[b], sizes[a] + sizes[b]
        share = sizes[a] / both
        if structure.shared:  # the gap between the means joins the scatter that all share
            squares = ((gaps @ parameters.factors[0]) ** 2).sum(axis=1)
            return sizes.sum() / 2 * np.log1p(share * sizes[b] * squares / sizes.sum())
        between = structure.outer(gaps * (share * sizes[b])[:, None], gaps)
        covariances = structure.estimate(between, both)
        covariances += structure.expand(share) * parameters.covariances[a]
        covariances += structure.expand(1 - share) * parameters.covariances[b]
        factors = structure.factorize(structure.widen(covariances, SUM_ERROR, 0.0))
        apart = sizes * structure.log_det(parameters.factors, d)
        return apart[a] + apart[b] - both * structure.log_det(factors, d)

    def condition(self, parameters: GaussianParameters, values: FloatArray) -> Conditional:
        return parameters.normals.condition(values)

    def expected_statistics(self, parameters: GaussianParameters, sizes: FloatArray) -> Moments:
        scatter = self.structure.scatter(parameters.covariances, sizes, self.d)
        return Moments.about_means(sizes, parameters.means, scatter, self.structure)

    def compile(self, offsets: FloatArray, parameters: GaussianParameters) -> CompiledSweep:
        return CompiledSweep(offsets, parameters.normals)


def _centred(values: FloatArray, centres: FloatArray) -> FloatArray:
    """(k, d, n). With the rows last, NumPy's inner loops are long."""
    return np.ascontiguousarray(values.mT, float) - centres[:, :, None]


def _heaviest_rows(resp: Responsibilities) -> IntArray:
    """For each cluster, a row in which it has its largest responsibility."""
    if not isinstance(resp, csr_array):
        return resp.argmax(axis=1)
    rows, lengths = np.zeros(resp.shape[0], np.int64), np.diff(resp.indptr)
    starts = resp.indptr[:-1][lengths > 0]
    largest = np.repeat(np.maximum.reduceat(resp.data, starts), lengths[lengths > 0])
    at_largest = np.flatnonzero(resp.data == largest)
    rows[lengths > 0] = resp.indices[at_largest[np.searchsorted(at_largest, starts)]]
    return rows
