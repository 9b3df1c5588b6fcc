"""Between the mixtures of groups and the ordinary ones that estimators hold."""

from __future__ import annotations

import numpy as np

from daskgmm._components.factor.parameters import Factors, column_squares
from daskgmm._components.gaussian.covariance import DIAGONAL, FULL
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._encoding.encoding import Encoding
from daskgmm._groups.m_step import GroupMStep
from daskgmm._groups.mixtures import Mixtures, as_matrices, flat
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._model.values import ModelParameters


def as_one_group(mixture: Mixture) -> Mixtures:
    own = mixture.numeric
    k, d = own.means.shape
    loadings = np.empty((k, 0, d))
    if isinstance(own, Factors):
        loadings = own.loadings
        covariances = loadings.mT @ loadings + as_matrices(own.uniquenesses)
        own = GaussianParameters.of(FULL, own.means, covariances)
    shape = (k, d, d) if own.structure.dense else (k, d)
    covariances, factors = (np.broadcast_to(a, shape) for a in (own.covariances, own.factors))
    parts = mixture.weights, own.means, covariances, factors, mixture.level_proba, loadings
    return Mixtures(*(part[None].copy() for part in parts))


def as_mixture(one_group: Mixtures, m_step: GroupMStep) -> Mixture:
    """As the kind of mixture that this M-step fits."""
    own, structure = one_group.cut(m_step.room), m_step.structure
    if own.loadings.size:
        uniquenesses = own.variances[0] - column_squares(own.loadings[0])
        return _mixture(m_step.model, own, Factors(own.means[0], own.loadings[0], uniquenesses))
    kept = np.s_[0, : 1 if structure.shared else None, : 1 if structure.isotropic else None]
    numeric = GaussianParameters(structure, own.means[0], own.covariances[kept], own.factors[kept])
    return _mixture(m_step.model, own, numeric)


def as_components(mixtures: Mixtures, encoding: Encoding) -> Mixture:
    """All G·k components as one mixture, without their correlations."""
    variances = flat(mixtures.variances)
    numeric = GaussianParameters(DIAGONAL, flat(mixtures.means), variances, variances**-0.5)
    return _mixture(ModelType(DIAGONAL.name).for_columns(encoding), mixtures, numeric)


def _mixture(model: Model, mixtures: Mixtures, numeric: object) -> Mixture:
    blocks = (numeric,) if model.encoding.is_plain else (numeric, flat(mixtures.proba))
    return Mixture(model, flat(mixtures.weights), ModelParameters(blocks))
