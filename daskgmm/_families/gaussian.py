"""Gaussian components, on the compiled sweep."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from daskgmm._families.covariance import COVARIANCE_MODELS, CovarianceModel
from daskgmm._families.family import DegenerateError, Density, Family, Posterior
from daskgmm._families.floor import Floor
from daskgmm._families.moments import Moments
from daskgmm._kernels.launch import Kernel, weighted_moments
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray, IntArray, Rows, checked


@dataclass(frozen=True)
class Gaussians:
    """The parameters of k Gaussians. `covariance.py` gives the shapes."""

    model: CovarianceModel
    means: FloatArray  # (k, d)
    covariances: FloatArray
    factors: FloatArray  # U, with U Uᵀ = Σ⁻¹

    @classmethod
    def of(cls, model: CovarianceModel, means: FloatArray, covariances: FloatArray) -> Gaussians:
        return cls(model, means, covariances, model.factorize(covariances))

    def __getitem__(self, components: np.ndarray) -> Gaussians:
        own = slice(None) if self.model.shared else components
        return Gaussians(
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
        return np.broadcast_to(peaks, k)

    def projected_covariances(self, basis: FloatArray) -> FloatArray:
        """(k, m, m): BᵀΣⱼB for a (d, m) basis, without building the matrices of a diagonal type."""
        if self.model.dense:
            seen = basis.T @ self.covariances @ basis
        else:
            seen = np.einsum("da,kd,db->kab", basis, self.variances, basis)
        return np.broadcast_to(seen, (len(self.means), *seen.shape[1:]))


@dataclass(frozen=True)
class Gaussian(Family):
    """Gaussians of one covariance model. A fit needs a floor; a fitted model scores without."""

    model: CovarianceModel
    floor: Floor | None = None

    @property
    def name(self) -> str:
        return self.model.name

    def log_prob(self, parameters: Gaussians, rows: Rows) -> FloatArray:
        density = self.density(np.zeros(len(parameters.means)), parameters)
        components = np.arange(len(parameters.means))[:, None]
        return np.column_stack([density.only(one).log_density(rows) for one in components])

    def statistics(self, values: FloatArray, resp: csr_array) -> Moments:
        centres = values[resp.argmax(axis=1)]  # real rows: a constant column gets exact zeros
        return Moments(
            *weighted_moments(self.model.form, values, resp, centres), centres, self.model
        )

    def maximize(self, statistics: Moments, previous: Gaussians | None) -> Gaussians:
        """μ = Σ r x / Σ r, and Σ = S / Σ r above the floor."""
        model, centred = self.model, statistics.centred()
        covariances = model.estimate(centred.second, centred.weight)
        if self.floor is not None:
            covariances = self.floor.clamp(model, self.floor.widen(model, covariances))
        return Gaussians.of(model, centred.centre, covariances)

    def expected_log_prob(self, parameters: Gaussians, statistics: Moments) -> FloatArray:
        """w log p(μ) - ½ tr(Σ⁻¹S), with S about μ. A pooled trace is shared out by weight."""
        weight, scatter = statistics.weight, statistics.about(parameters.means).second
        products = self.model.square(parameters.factors) * scatter
        traces = products.reshape(len(products), -1).sum(axis=1)
        if self.model.shared:
            traces = np.full(len(weight), traces[0] / len(weight))
        return weight * parameters.log_peaks - traces / 2

    def n_parameters(self, k: int, d: int) -> int:
        return k * d + self.model.n_parameters(k, d)

    def means(self, parameters: Gaussians) -> FloatArray:
        return parameters.means

    def draw(self, parameters: Gaussians, labels: IntArray, rng: np.random.Generator) -> FloatArray:
        rows = rng.standard_normal((len(labels), parameters.means.shape[1]))
        for j, mean in enumerate(parameters.means):
            own, covariance = labels == j, parameters.covariances[0 if self.model.shared else j]
            rows[own] = mean + self.model.colour(rows[own], covariance)
        return rows

    def condition(self, density: Density, rows: Rows) -> FloatArray:
        assert isinstance(density, GaussianDensity)
        return density.kernel(Rows(rows.values, None, True), impute=True).imputed

    def density(self, offsets: FloatArray, parameters: Gaussians) -> Density:
        return GaussianDensity(Gaussian(self.model), offsets, parameters)  # workers need no floor

    def regularized(self, summary: DataSummary, k: int, reg_covar: float | str) -> Gaussian:
        return replace(self, floor=Floor.of(self.model, summary, k, reg_covar))

    def n_values(self, k: int, d: int) -> int:
        return self.model.n_values(k, d)

    def rows_needed(self, d: int) -> int:
        return self.model.rows_needed(d)

    def squared_change(self, change: Moments, parameters: Gaussians) -> FloatArray:
        variances, change = parameters.variances, change.about(parameters.means)
        squares = change.weight**2 + (change.first**2 / variances).sum(axis=1)
        if not self.model.shared:
            squares += ((self.model.diagonal(change.second) / variances) ** 2).sum(axis=1) / 2
        return squares

    def defects(self, parameters: Gaussians, rows: FloatArray, summary: DataSummary) -> list[str]:
        assert self.floor is not None
        needed, notes = self.rows_needed(int((~summary.columns.constant).sum())), []
        for j, flat in enumerate(self.flat(parameters, summary)):
            if rows[j] < needed - 0.5:
                notes.append(
                    f"component {j} holds only {rows[j]:.0f} row(s), too few for a "
                    f"{self.name} covariance of {summary.d} column(s)"
                )
            elif flat.any():
                i = int(flat.argmax())
                level = parameters.variances[j, i] <= 2 * self.floor.collapsed[i]
                value = (
                    f"= {parameters.means[j, i]:.10g}" if level else "follows from other columns"
                )
                notes.append(
                    f"component {j} is a point mass of {rows[j]:,.0f} rows, in which column "
                    f"{summary.names[i]!r} {value}"
                )
        return notes

    def flat(self, parameters: Gaussians, summary: DataSummary) -> BoolArray:
        """(k, d): where a component has no spread of its own, though the data has."""
        flat, sample = self._at_floor(parameters), summary.sample
        if not flat.any() or (whole := ~np.isnan(sample.values).any(axis=1)).sum() <= summary.d:
            return flat
        single = self.statistics(sample.values[whole], csr_array(sample.weights[None, whole]))
        return flat & ~self._at_floor(self.maximize(single, None))[0]

    def _at_floor(self, parameters: Gaussians) -> BoolArray:
        floor, model = self.floor, self.model
        assert floor is not None
        given_earlier_columns = model.diagonal(parameters.factors) ** -2.0
        collapsed = model.diagonal(model.restrict(floor.collapsed))
        limit = 100 * floor.share * parameters.variances + collapsed
        return (given_earlier_columns <= limit) & ~floor.constant

    def remembered(self, parameters: Gaussians, sizes: FloatArray, scatter: Any) -> Moments:
        """Moments that give these parameters. `scatter` is theirs before the floor, if known."""
        means = parameters.means
        derived = self.model.scatter(parameters.covariances, sizes, means.shape[1])
        scatter = derived if scatter is None else checked(scatter, "scatter", derived.shape)
        return Moments(sizes, np.zeros_like(means), scatter, means, self.model)

    def to_attributes(self, parameters: Gaussians) -> dict[str, FloatArray]:
        """The parameters under scikit-learn's names, in its shapes."""
        shape = self.model.shape(*parameters.means.shape)
        return {
            "means_": parameters.means,
            "covariances_": parameters.covariances.reshape(shape),
            "precisions_cholesky_": parameters.factors.reshape(shape),
            "precisions_": self.model.square(parameters.factors).reshape(shape),
        }

    def from_attributes(self, attributes: Mapping[str, Any], k: int, d: int) -> Gaussians:
        """The inverse of `to_attributes`, which checks what a user may have set by hand."""
        model, shape = self.model, self.model.shape(k, d)
        means = checked(attributes.get("means_"), "means_", (k, d))
        covariances, factors = (
            attributes.get("covariances_"),
            attributes.get("precisions_cholesky_"),
        )
        if factors is None:
            return Gaussians.of(model, means, self.checked(covariances, "covariances_", k, d))
        factors = model.upper(model.internal(checked(factors, "precisions_cholesky_", shape)))
        if covariances is None:
            return Gaussians(model, means, model.invert(model.square(factors)), factors)
        covariances = model.internal(checked(covariances, "covariances_", shape))
        return Gaussians(model, means, covariances, factors)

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
        own: Gaussians = self.parameters
        return Kernel(own.model.form, self.offsets + own.log_peaks, own.means, own.factors)

    def evaluate(
        self,
        rows: Rows,
        *,
        statistics: bool = False,
        scores: bool = False,
        proba: bool = False,
        rough: bool = False,
    ) -> Posterior:
        """The E-step in one compiled sweep, which keeps no responsibilities unless asked to."""
        own: Gaussians = self.parameters
        swept = self.kernel(rows, moments=statistics, scores=scores, proba=proba, rough=rough)
        moments = Moments(swept.weight, swept.first, swept.second, own.means, own.model)
        by_row = swept.log_density, swept.labels, swept.proba, swept.hole_entropy
        return Posterior(swept.log_likelihood, swept.doubt, moments, *by_row)


def family_named(covariance_type: str) -> Gaussian:
    if covariance_type not in COVARIANCE_MODELS:
        raise ValueError(
            f"covariance_type must be one of {list(COVARIANCE_MODELS)}, not {covariance_type!r}."
        )
    return Gaussian(COVARIANCE_MODELS[covariance_type])


def _outer(scales: FloatArray) -> FloatArray:
    return scales[:, :, None] * scales[:, None, :]
