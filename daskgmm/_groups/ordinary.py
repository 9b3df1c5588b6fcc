"""Between the mixtures of groups and the ordinary ones that estimators hold."""

from __future__ import annotations

import numpy as np

from daskgmm._components.gaussian.covariance import DIAGONAL
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._encoding.encoding import Encoding
from daskgmm._groups.mixtures import Mixtures, flat
from daskgmm._model.mixture import Mixture
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._model.values import ModelParameters


def as_one_group(mixture: Mixture) -> Mixtures:
    own: GaussianParameters = mixture.numeric
    k, d = own.means.shape
    shape = (k, d, d) if own.structure.dense else (k, d)
    covariances, factors = (np.broadcast_to(a, shape) for a in (own.covariances, own.factors))
    parts = mixture.weights, own.means, covariances, factors, mixture.level_proba
    return Mixtures(*(part[None].copy() for part in parts))


def as_mixture(mixtures: Mixtures, group: int, k: int, model: Model) -> Mixture:
    """One group's mixture, in arrays of its own."""
    structure = model.components[0].structure  # type: ignore[attr-defined]
    own = mixtures[[group]].cut(k, structure.dense)
    kept = np.s_[0, : 1 if structure.shared else k, : 1 if structure.isotropic else None]
    numeric = GaussianParameters(structure, own.means[0], own.covariances[kept], own.factors[kept])
    return _mixture(model, own, numeric)


def as_components(mixtures: Mixtures, encoding: Encoding) -> Mixture:
    """All G·k components as one mixture, without their correlations."""
    variances = flat(mixtures.variances)
    numeric = GaussianParameters(DIAGONAL, flat(mixtures.means), variances, variances**-0.5)
    return _mixture(ModelType(DIAGONAL.name).for_columns(encoding), mixtures, numeric)


def _mixture(model: Model, mixtures: Mixtures, numeric: GaussianParameters) -> Mixture:
    blocks = (numeric,) if model.encoding.is_plain else (numeric, flat(mixtures.proba))
    return Mixture(model, flat(mixtures.weights), ModelParameters(blocks))
