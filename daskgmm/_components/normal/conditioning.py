"""Conditions normal distributions on the values that each row has.

Let u = x - μ, with 0 for each missing value. The missing values are Bᵀh + ε, for a few hidden
variables h and independent noise ε of variance D. The hidden variables and the observed values are
jointly normal, with the precision [[A, -J], [-Jᵀ, P]]:

                        h                    A                  J       P      B    D
    with correlations   the missing values   Σ⁻¹, among those   -Σ⁻¹    Σ⁻¹    I    0
    Σ = ΛΛᵀ + Ψ         the factors          I + ΛᵀΨ⁻¹Λ         ΛᵀΨ⁻¹   Ψ⁻¹    Λᵀ   Ψ
    diagonal            none                                            Σ⁻¹         Σ

Only A depends on the row, and only through which columns it lacks: for factors, its product runs
over the observed ones. With A₀ for the A of a complete row, all three kinds then follow one rule.

    E[h] = A⁻¹Ju and Cov(h) = A⁻¹
    x̂ = μ + BᵀE[h] and C = BᵀA⁻¹B + D    the mean and covariance of the missing values
    |C| = |D| |A₀| / |A|                 where a D of 0 is left out
    log p(observed values) = log p(x̂) + ½ log|2πC|
    E[(x - μ)(x - μ)ᵀ] = (x̂ - μ)(x̂ - μ)ᵀ + C

Given all that its row has besides, an observed value has the variance vᵢ = 1 / (P - JᵀA⁻¹J)ᵢᵢ and
the mean xᵢ - vᵢgᵢ, where g = Σ⁻¹(x̂ - μ).
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from daskgmm._components.conditional import Conditional, by_column
from daskgmm._components.normal.patterns import Batch, Patterns
from daskgmm._components.statistics import DegenerateError
from daskgmm._kernels.cholesky import invert
from daskgmm._kernels.launch import BaseKernel
from daskgmm._types import FloatArray


class Links(NamedTuple):
    """How H hidden variables and d columns are linked. Clusters that share these have k = 1."""

    slopes: FloatArray  # (k, H, d): J
    effects: FloatArray  # (k, H, d): B
    precisions: FloatArray  # (k, d): the diagonal of P
    noise: FloatArray  # (k, d): D
    log_dets: FloatArray  # (k,): log|A₀|


class Normals(ABC):
    """k normal distributions, with the linear algebra that suits their covariances."""

    means: FloatArray  # (k, d)
    log_peaks: FloatArray  # (k,): the log density at the mean
    n_factors: int | None  # None if the hidden variables are the missing values

    @property
    @abstractmethod
    def links(self) -> Links: ...

    @property
    @abstractmethod
    def variances(self) -> tuple[FloatArray, FloatArray]:
        """(k or 1, d): of each column alone, and given all others."""

    @abstractmethod
    def hidden_precisions(self, batch: Batch) -> FloatArray:
        """(m, m, k or 1, p): A, padded with the identity."""

    @abstractmethod
    def distances(self, centred: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The (k, n) squared distances of complete (k, d, n) rows, and their whitened residuals."""

    @abstractmethod
    def gradients(self, residuals: FloatArray) -> FloatArray:
        """(k, d, n): g, from those residuals."""

    @abstractmethod
    def scatter(self, given: Completion, resp: FloatArray, weighted: FloatArray) -> FloatArray:
        """Σ r E[(x - μ)(x - μ)ᵀ], as the kernel lays it out. `weighted` is r (x̂ - μ)."""

    @abstractmethod
    def statistics(self, weight: FloatArray, first: FloatArray, scatter: FloatArray) -> Any:
        """The component's `Statistics`, from sums about the means."""

    @abstractmethod
    def kernel(self, constants: FloatArray) -> BaseKernel:
        """The compiled E-step, given each cluster's log joint density at its mean."""

    def complete(self, cells: FloatArray, patterns: Patterns | None = None) -> Completion:
        """Fills in the (d, n) cells, once for each cluster."""
        missing = np.isnan(cells)
        patterns = patterns or Patterns.of(missing, len(self.means), self.n_factors)
        if missing.any():
            centred = np.where(missing, 0.0, cells) - self.means[:, :, None]
            centred *= 1 - patterns.missing
        else:
            centred = cells - self.means[:, :, None]
        return Completion.of(self, centred, patterns)

    def condition(self, values: FloatArray) -> Conditional:
        """Each of (n, d) values, given the others in its row."""
        given = self.complete(cells := by_column(values))
        means = given.gradients
        means *= given.variances
        np.subtract(cells, means, out=means)
        if (missing := np.isnan(cells)).any():
            np.add(given.centred, self.means[:, :, None], out=means, where=missing)
        sds = np.sqrt(given.variances)
        sds = np.broadcast_to(sds, (len(means), *sds.shape[1:]))
        return Conditional(cells, given.log_density, means, sds)


@dataclass(frozen=True)
class Completion:
    """What k clusters expect of the missing values in n rows."""

    normals: Normals
    patterns: Patterns
    centred: FloatArray  # (k, d, n): x̂ - μ
    covariances: list[FloatArray]  # (m, m, k or 1, p) for each batch: A⁻¹, padded with zeros
    log_volumes: FloatArray  # (k or 1, n): ½ log|2πC|

    @classmethod
    def of(cls, normals: Normals, centred: FloatArray, patterns: Patterns) -> Completion:
        """Overwrites `centred`, which is u."""
        slopes, effects, _, noise, complete_log_dets = normals.links
        log_volumes = np.log(math.tau * np.where(noise > 0, noise, 1.0)) @ patterns.missing / 2
        if not patterns.batches:
            return cls(normals, patterns, centred, [], log_volumes)
        pulls = slopes @ centred
        hidden, covariances = np.zeros(pulls.shape), []
        for batch in patterns.batches:
            try:
                inverses, log_dets = invert(normals.hidden_precisions(batch))
            except np.linalg.LinAlgError:
                raise DegenerateError from None
            inverses *= batch.both_hidden
            covariances.append(inverses)
            own = pulls.take(batch.places)
            if len(batch.firsts) == 1:
                own = inverses[..., 0].transpose(2, 0, 1) @ own
            else:
                own = np.einsum("abkr,kbr->kar", inverses.take(batch.pattern_of, axis=3), own)
            hidden.ravel()[batch.places] = own
            ratios = (complete_log_dets[:, None] - log_dets) / 2
            log_volumes[:, batch.rows] += ratios.take(batch.pattern_of, axis=1)
        centred += hidden if normals.n_factors is None else effects.mT @ hidden * patterns.missing
        return cls(normals, patterns, centred, covariances, log_volumes)

    @cached_property
    def _distances(self) -> tuple[FloatArray, FloatArray]:
        return self.normals.distances(self.centred)

    @property
    def log_density(self) -> FloatArray:
        """(k, n): of the values that each row has."""
        return self.normals.log_peaks[:, None] + self.log_volumes - self._distances[0] / 2

    @property
    def entropy(self) -> FloatArray:
        """(k or 1, n): minus the expected log density of the missing values."""
        return self.log_volumes + self.patterns.missing.sum(axis=0) / 2

    @property
    def gradients(self) -> FloatArray:
        """(k, d, n): g, as a new array."""
        return self.normals.gradients(self._distances[1])

    @cached_property
    def variances(self) -> FloatArray:
        """(k or 1, d, n or 1): of each value, given all that its row has besides."""
        alone, given_all = self.normals.variances
        if not self.patterns.batches:
            return given_all[:, :, None]
        slopes, effects, precisions, noise, _ = self.normals.links
        variances = given_all[:, :, None].repeat(self.centred.shape[2], axis=2)
        for batch, inverses in zip(self.patterns.batches, self.covariances, strict=True):
            missing = batch.missing.T
            hidden = batch.hidden.T if self.normals.n_factors is None else np.newaxis
            links = np.where(missing[:, None], effects[:, hidden], slopes[:, hidden])
            products = np.ascontiguousarray(inverses.transpose(2, 3, 0, 1)) @ links
            shared = np.einsum("kpmd,kpmd->kpd", products, links)
            # The difference may have rounded, but no variance exceeds that of its column alone.
            observed = 1 / np.maximum(precisions[:, None] - shared, 1 / alone[:, None])
            by_pattern = np.where(missing, noise[:, None] + shared, observed)
            variances[:, :, batch.rows] = by_pattern[:, batch.pattern_of].mT
        return variances

    def hidden_scatters(self, resp: FloatArray) -> Iterator[tuple[Batch, FloatArray]]:
        """Each batch, and the (m, m, k, p) sums Σ r Cov(h) over the rows of its patterns."""
        for batch, inverses in zip(self.patterns.batches, self.covariances, strict=True):
            yield batch, inverses * np.add.reduceat(resp.take(batch.rows, 1), batch.firsts, axis=1)

    def noise_scatter(self, resp: FloatArray) -> FloatArray:
        """(k, d): Σ r D over the missing values."""
        return resp @ self.patterns.missing.T * self.normals.links.noise
