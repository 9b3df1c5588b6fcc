"""The linear algebra of Gaussians, for the conditioning in `normal/conditioning.py`."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from daskgmm._components.conditional import Conditional, by_column
from daskgmm._components.gaussian.covariance import CovarianceStructure
from daskgmm._components.gaussian.moments import Moments
from daskgmm._components.normal.conditioning import Completion, Links, Normals
from daskgmm._components.normal.patterns import Batch, Patterns
from daskgmm._kernels.conditionals import regress
from daskgmm._kernels.launch import Kernel
from daskgmm._kernels.layout import in_panels
from daskgmm._types import BoolArray, FloatArray


@dataclass
class _Gaussians(Normals):
    structure: CovarianceStructure
    means: FloatArray
    covariances: FloatArray
    factors: FloatArray  # U, with U Uᵀ = Σ⁻¹
    log_peaks: FloatArray

    @property
    def variances(self) -> tuple[FloatArray, FloatArray]:
        return self.structure.diagonal(self.covariances), 1 / self.links.precisions

    def distances(self, centred: FloatArray) -> tuple[FloatArray, FloatArray]:
        whitened = self.structure.whiten(self.factors, centred)
        return np.einsum("kdn,kdn->kn", whitened, whitened), whitened

    def statistics(self, weight: FloatArray, first: FloatArray, scatter: FloatArray) -> Moments:
        return Moments(weight, first, scatter, self.means, self.structure)

    def kernel(self, constants: FloatArray) -> Kernel:
        return Kernel(self.structure.form, constants, self.means, self.factors)


class Uncorrelated(_Gaussians):
    """Nothing is hidden, since a row's other values say nothing about a missing one."""

    n_factors = 0

    @cached_property
    def links(self) -> Links:
        k, d = self.means.shape
        nothing, variances = np.empty((k, 0, d)), np.broadcast_to(self.covariances, (k, d))
        return Links(nothing, nothing, 1 / variances, variances, np.zeros(k))

    def hidden_precisions(self, batch: Batch) -> FloatArray:
        return np.empty((0, 0, len(self.means), len(batch.firsts)))

    def gradients(self, residuals: FloatArray) -> FloatArray:
        return self.factors[:, :, None] * residuals

    def scatter(self, given: Completion, resp: FloatArray, weighted: FloatArray) -> FloatArray:
        return self.structure.summed_outer(weighted, given.centred) + given.noise_scatter(resp)

    def condition(self, values: FloatArray) -> Conditional:
        """The means and sds are the same in every row."""
        cells, sds = by_column(values), np.sqrt(self.links.noise)[:, :, None]
        return Conditional(cells, self.complete(cells).log_density, self.means[:, :, None], sds)


@dataclass
class Correlated(_Gaussians):
    """The hidden variables are the missing values."""

    n_factors = None
    _last: list[_Regression] = field(default_factory=list)  # the next rows will likely need it too

    @cached_property
    def links(self) -> Links:
        precisions = self.structure.square(self.factors)
        diagonals = self.structure.diagonal(precisions)
        k, d = diagonals.shape
        return Links(-precisions, np.eye(d)[None], diagonals, np.zeros((k, d)), np.zeros(k))

    def hidden_precisions(self, batch: Batch) -> FloatArray:
        hidden, slopes = batch.hidden, self.links.slopes
        places = hidden[:, None] * len(batch.missing) + hidden
        blocks = slopes.reshape(len(slopes), -1).take(places, axis=1)
        padding = np.eye(len(hidden))[:, :, None, None] * ~batch.both_hidden
        return padding - blocks.transpose(1, 2, 0, 3) * batch.both_hidden

    def gradients(self, residuals: FloatArray) -> FloatArray:
        return self.factors @ residuals

    def scatter(self, given: Completion, resp: FloatArray, weighted: FloatArray) -> FloatArray:
        (k, d), scatter = self.means.shape, self.structure.summed_outer(weighted, given.centred)
        starts = np.arange(k)[:, None] % len(scatter) * d * d
        for batch, sums in given.hidden_scatters(resp):
            places = (batch.hidden[:, None] * d + batch.hidden)[:, :, None] + starts
            scatter += np.bincount(places.ravel(), sums.ravel(), scatter.size).reshape(-1, d, d)
        return scatter

    def condition(self, values: FloatArray) -> Conditional:
        """Many rows with one pattern, such as the complete ones, share one linear map."""
        missing = np.isnan(values)
        incomplete = missing.any(axis=1)
        if not incomplete.any():
            return self._of_complete_rows(values)
        if len(values) > values.shape[1] and (missing == missing[0]).all():
            return self._regression(missing[0])(values)
        if incomplete.all():
            return super().condition(values)
        most = self._of_complete_rows(np.where(missing, 0.0, values))
        rest, sds = super().condition(values[incomplete]), most.sds.repeat(len(values), axis=2)
        most.log_density[:, incomplete], most.means[..., incomplete] = rest.log_density, rest.means
        sds[..., incomplete] = rest.sds
        return Conditional(by_column(values), most.log_density, most.means, sds)

    @cached_property
    def _of_complete_rows(self) -> _Regression:
        missing, panels = np.zeros(self.means.shape[1], bool), in_panels(-self.links.slopes)
        return _Regression(missing, self.means, panels, self.variances[1], self.log_peaks)

    def _regression(self, missing: BoolArray) -> _Regression:
        """The map's matrix is what conditioning makes of the d unit vectors."""
        for known in self._last[:]:
            if (known.missing == missing).all():
                return known
        k, d = self.links.precisions.shape
        patterns = Patterns.of(missing[:, None].repeat(d, axis=1), k, None)
        given = Completion.of(self, np.tile(np.diag(1.0 - missing), (k, 1, 1)), patterns)
        slopes = np.where(missing[:, None], given.centred / -given.variances, given.gradients)
        variances, log_peaks = given.variances[:, :, 0], self.log_peaks + given.log_volumes[:, 0]
        found = _Regression(missing, self.means, in_panels(slopes.mT), variances, log_peaks)
        self._last[:] = [found]
        return found


@dataclass(frozen=True)
class _Regression:
    """Each column on the others, for rows that all lack the same columns.

    The missing values and their means enter `regress` as 0, so they add nothing to a distance.
    """

    missing: BoolArray  # (d,)
    means: FloatArray  # (k, d)
    panels: FloatArray
    variances: FloatArray  # (k or 1, d)
    log_peaks: FloatArray  # (k,): of the observed columns

    def __call__(self, values: FloatArray) -> Conditional:
        cells, centres = by_column(values), np.where(self.missing, 0.0, self.means)
        cells[self.missing] = 0.0
        means, squares = regress(cells, centres, self.panels, self.variances)
        cells[self.missing] = np.nan
        means[:, self.missing] += self.means[:, self.missing, None]
        sds = np.sqrt(np.broadcast_to(self.variances, self.means.shape))[:, :, None]
        return Conditional(cells, self.log_peaks[:, None] - squares / 2, means, sds)
