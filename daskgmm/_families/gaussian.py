"""Gaussian components, on the compiled sweep."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from daskgmm._families.conditional import Conditional
from daskgmm._families.conditioning import DenseConditioner, condition_diagonal
from daskgmm._families.covariance import DIAGONAL, FULL, SPHERICAL, TIED, CovarianceModel
from daskgmm._families.family import DegenerateError, Density, Posterior
from daskgmm._families.moments import Moments
from daskgmm._families.normal import Normal, log_prob_one_by_one
from daskgmm._kernels.launch import Kernel, weighted_moments
from daskgmm._kernels.levels import NO_LOOKUP, Lookup
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FloatArray, IntArray, Rows, checked


@dataclass(frozen=True)
class GaussianParameters:
    """The parameters of k Gaussians. `covariance.py` gives the shapes."""

    model: CovarianceModel
    means: FloatArray  # (k, d)
    covariances: FloatArray
    factors: FloatArray  # U, with U Uᵀ = Σ⁻¹

    @classmethod
    def of(
        cls, model: CovarianceModel, means: FloatArray, covariances: FloatArray
    ) -> GaussianParameters:
        return cls(model, means, covariances, model.factorize(covariances))

    def __reduce__(self) -> tuple[type[GaussianParameters], tuple[object, ...]]:
        return type(self), (self.model, self.means, self.covariances, self.factors)  # no cache

    def __getitem__(self, components: np.ndarray) -> GaussianParameters:
        own = slice(None) if self.model.shared else components
        return GaussianParameters(
            self.model, self.means[components], self.covariances[own], self.factors[own]
        )

    @property
    def variances(self) -> FloatArray:
        """(k, d)"""
        return np.broadcast_to(self.model.diagonal(self.covariances), self.means.shape)

    @property
    def log_peaks(self) -> FloatArray:
        """(k,): each component's log density at its mean."""
        k, d = self.means.shape
        peaks = self.model.log_det(self.factors, d) - d / 2 * math.log(math.tau)
        return peaks.repeat(k) if self.model.shared else peaks

    @cached_property
    def conditioner(self) -> DenseConditioner:
        return DenseConditioner(self.means, self.model.square(self.factors), self.log_peaks)

    def projected_covariances(self, basis: FloatArray) -> FloatArray:
        """(k, m, m): BᵀΣⱼB for a (d, m) basis, without building the matrices of a diagonal type."""
        if self.model.dense:
            seen = basis.T @ self.covariances @ basis
        else:
            seen = np.einsum("da,kd,db->kab", basis, self.variances, basis)
        return np.broadcast_to(seen, (len(self.means), *seen.shape[1:]))


@dataclass(frozen=True)
class Gaussian(Normal):
    """Gaussians of one covariance model."""

    @property
    def name(self) -> str:
        return self.model.name

    def log_prob(self, parameters: GaussianParameters, rows: Rows) -> FloatArray:
        return log_prob_one_by_one(self, parameters, rows)

    def statistics(self, values: FloatArray, resp: csr_array) -> Moments:
        # Real rows are near their means, and leave exact zeros in a constant column.
        centres = values[_heaviest_rows(resp)]
        return Moments(
            *weighted_moments(self.model.form, values, resp, centres), centres, self.model
        )

    def maximize(
        self, statistics: Moments, previous: GaussianParameters | None
    ) -> GaussianParameters:
        """μ = Σ r x / Σ r, and Σ = S / Σ r above the floor."""
        model, centred = self.model, statistics.centred()
        sizes, means = centred.weight, centred.centre
        covariances = model.estimate(centred.second, sizes)
        del centred  # a wide scatter is as large as the model
        if self.floor is None:
            return GaussianParameters.of(model, means, covariances)
        return GaussianParameters(model, *self.floor.apply(model, sizes, means, covariances))

    def expected_log_prob(self, parameters: GaussianParameters, statistics: Moments) -> FloatArray:
        """w log p(μ) - ½ tr(Σ⁻¹S), with S about μ. A pooled trace is shared out by weight."""
        weight, scatter = statistics.weight, statistics.about(parameters.means).second
        products = self.model.square(parameters.factors) * scatter
        traces = products.reshape(len(products), -1).sum(axis=1)
        if self.model.shared:
            traces = np.full(len(weight), traces[0] / len(weight))
        return weight * parameters.log_peaks - traces / 2

    def n_parameters(self, k: int, d: int) -> int:
        return k * d + self.model.n_parameters(k, d)

    def draw(
        self, parameters: GaussianParameters, labels: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        rows = rng.standard_normal((len(labels), parameters.means.shape[1]))
        for j, mean in enumerate(parameters.means):
            own, covariance = labels == j, parameters.covariances[0 if self.model.shared else j]
            rows[own] = mean + self.model.colour(rows[own], covariance)
        return rows

    def condition(self, parameters: GaussianParameters, values: FloatArray) -> Conditional:
        if self.model.dense:
            return parameters.conditioner(values)
        return condition_diagonal(parameters.means, parameters.variances, values)

    def density(self, offsets: FloatArray, parameters: GaussianParameters) -> Density:
        return GaussianDensity(Gaussian(self.model), offsets, parameters)  # workers need no floor

    def n_values(self, k: int, d: int) -> int:
        return self.model.n_values(k, d)

    def rows_needed(self, d: int) -> int:
        return self.model.rows_needed(d)

    def squared_change(self, change: Moments, parameters: GaussianParameters) -> FloatArray:
        variances, change = parameters.variances, change.about(parameters.means)
        squares = change.weight**2 + (change.first**2 / variances).sum(axis=1)
        if not self.model.shared:
            squares += ((self.model.diagonal(change.second) / variances) ** 2).sum(axis=1) / 2
        return squares

    def merge_loss(
        self, statistics: Moments, parameters: GaussianParameters, a: IntArray, b: IntArray
    ) -> FloatArray:
        """½ (n log|Σ| - nₐ log|Σₐ| - n_b log|Σ_b|), from covariances that are above the floor."""
        model, d = self.model, parameters.means.shape[1]
        sizes = statistics.weight + 1e-12 * statistics.weight.sum()
        gaps, both = parameters.means[a] - parameters.means[b], sizes[a] + sizes[b]
        share = sizes[a] / both
        if model.shared:  # the scatter that all share gains one rank
            squares = ((gaps @ parameters.factors[0]) ** 2).sum(axis=1)
            return sizes.sum() / 2 * np.log1p(share * sizes[b] * squares / sizes.sum())
        covariances = model.estimate(model.outer(gaps * (share * sizes[b])[:, None], gaps), both)
        covariances += model.expand(share) * parameters.covariances[a]
        covariances += model.expand(1 - share) * parameters.covariances[b]
        merged = model.log_det(model.factorize(model.widen(covariances, 1e-12, np.zeros(d))), d)
        own = sizes * model.log_det(parameters.factors, d)
        return own[a] + own[b] - both * merged

    def units(self, local_scales: FloatArray) -> FloatArray:
        if self.model.isotropic:  # the columns share a unit
            return np.full_like(local_scales, local_scales.mean())
        return local_scales

    def defects(
        self, parameters: GaussianParameters, rows: FloatArray, summary: DataSummary
    ) -> list[str]:
        assert self.floor is not None
        model, whole, factors = self.model, summary.whole, parameters.factors
        limits = np.broadcast_to(self.floor.collapsed(parameters.variances), parameters.means.shape)
        if model.dense and whole.null_space is not None:  # what all rows lack is no collapse
            factors = model.factorize(whole.null_space.filled(parameters.covariances))
        flat = model.conditional_variances(factors) <= model.reduce_variances(limits)
        return self._collapses(parameters, flat, rows, summary)

    def after(self, batch: Moments) -> Self:
        assert self.floor is not None
        return replace(self, floor=self.floor.after(batch))

    def memory(self, statistics: Moments) -> FloatArray:
        """The scatter about the means, before the floor."""
        return statistics.centred().second

    def checksum(self, parameters: GaussianParameters) -> int:
        return zlib.crc32(np.ascontiguousarray(parameters.covariances).data)

    def remembered(self, parameters: GaussianParameters, sizes: FloatArray, memory: Any) -> Moments:
        means = parameters.means
        derived = self.model.scatter(parameters.covariances, sizes, means.shape[1])
        scatter = derived if memory is None else checked(memory, "scatter", derived.shape)
        return Moments(sizes, np.zeros_like(means), scatter, means, self.model)

    def to_attributes(self, parameters: GaussianParameters) -> dict[str, FloatArray]:
        """The parameters under scikit-learn's names, in its shapes."""
        shape = self.model.shape(*parameters.means.shape)
        return {
            "means_": parameters.means,
            "covariances_": parameters.covariances.reshape(shape),
            "precisions_cholesky_": parameters.factors.reshape(shape),
            "precisions_": self.model.square(parameters.factors).reshape(shape),
        }

    def from_attributes(self, attributes: Mapping[str, Any], k: int, d: int) -> GaussianParameters:
        model, shape = self.model, self.model.shape(k, d)
        means = checked(attributes.get("means_"), "means_", (k, d))
        covariances, factors = (
            attributes.get("covariances_"),
            attributes.get("precisions_cholesky_"),
        )
        if factors is None:
            return GaussianParameters.of(
                model, means, self.checked(covariances, "covariances_", k, d)
            )
        factors = model.upper(model.internal(checked(factors, "precisions_cholesky_", shape)))
        if covariances is None:
            return GaussianParameters(model, means, model.invert(model.square(factors)), factors)
        covariances = model.internal(checked(covariances, "covariances_", shape))
        return GaussianParameters(model, means, covariances, factors)

    def as_sklearn(self, parameters: GaussianParameters) -> tuple[str, dict[str, Any]]:
        """A registered type is the one of scikit-learn's four that has its layout."""
        names = {model.form: model.name for model in (FULL, TIED, DIAGONAL, SPHERICAL)}
        return names[self.model.form], self.to_attributes(parameters)

    def given_covariances(self, precisions_init: Any, k: int, d: int) -> FloatArray:
        return self.model.invert(self.checked(precisions_init, "precisions_init", k, d))

    def assembled(self, means: FloatArray, covariances: FloatArray) -> GaussianParameters:
        return GaussianParameters.of(self.model, means, covariances)

    def checked(self, given: Any, name: str, k: int, d: int) -> FloatArray:
        """Covariances or precisions in our layout, if they are symmetric and positive definite."""
        model = self.model
        array = model.internal(checked(given, name, model.shape(k, d)))
        try:
            model.factorize(array)
            scales = np.sqrt(model.diagonal(array))
            if model.dense and (abs(array - array.mT) > 1e-6 * _outer(scales)).any():
                raise DegenerateError
        except DegenerateError:
            raise ValueError(f"{name} should be symmetric and positive-definite.") from None
        return array


class GaussianDensity(Density):
    @cached_property
    def kernel(self) -> Kernel:
        own: GaussianParameters = self.parameters
        return Kernel(own.model.form, self.offsets + own.log_peaks, own.means, own.factors)

    def evaluate(
        self,
        rows: Rows,
        *,
        statistics: bool = False,
        scores: bool = False,
        proba: bool = False,
        rough: bool = False,
        lookup: Lookup = NO_LOOKUP,
    ) -> Posterior:
        """The E-step in one compiled sweep, which keeps no responsibilities unless asked to."""
        own: GaussianParameters = self.parameters
        swept = self.kernel(
            rows, moments=statistics, scores=scores, proba=proba, rough=rough, lookup=lookup
        )
        moments = Moments(swept.weight, swept.first, swept.second, own.means, own.model)
        by_row = swept.log_density, swept.labels, swept.proba, swept.hole_entropy
        return Posterior(swept.log_likelihood, swept.entropy, moments, *by_row)

    def labels(self, rows: Rows) -> IntArray:
        return self.kernel.labels(rows)

    def expectations(self, rows: Rows, lookup: Lookup = NO_LOOKUP) -> FloatArray:
        return self.kernel(Rows(rows.values, None, True), impute=True, lookup=lookup).imputed


def _heaviest_rows(resp: csr_array) -> IntArray:
    """For each component, a row in which it has its largest responsibility."""
    rows, lengths = np.zeros(resp.shape[0], np.int64), np.diff(resp.indptr)
    starts = resp.indptr[:-1][lengths > 0]
    largest = np.repeat(np.maximum.reduceat(resp.data, starts), lengths[lengths > 0])
    at_largest = np.flatnonzero(resp.data == largest)
    rows[lengths > 0] = resp.indices[at_largest[np.searchsorted(at_largest, starts)]]
    return rows


def _outer(scales: FloatArray) -> FloatArray:
    return scales[:, :, None] * scales[:, None, :]
