"""What `PerGroup` reads from the estimator that it wraps, and how it gives one a group's model."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._anomaly.thresholds import Deviations, GroupProbability
from daskgmm._components.prior import Prior
from daskgmm._estimators.members import Member
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._estimators.outliers import GMMOutlierDetector
from daskgmm._estimators.search import GaussianMixtureSearch
from daskgmm._groups.e_step import EStep
from daskgmm._groups.em import Alone, Fitter, Outcome, Pooled
from daskgmm._groups.m_step import GroupMStep
from daskgmm._groups.model import GroupModels
from daskgmm._groups.ordinary import as_one_group
from daskgmm._groups.prior import GroupPrior, Strengths
from daskgmm._groups.thresholds import AlarmScore, Calibration
from daskgmm._kernels.grouped import is_small
from daskgmm._model import codec
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._types import IntArray

WRAPPABLE = GaussianMixture, GaussianMixtureSearch, GMMOutlierDetector

# A detector that is given no size fits this many components, in the place of its ensemble.
_DETECTOR_COMPONENTS = 3


@dataclass(frozen=True)
class Wrapped:
    """One of the `WRAPPABLE` estimators."""

    estimator: Any

    @property
    def is_detector(self) -> bool:
        return isinstance(self.estimator, GMMOutlierDetector)

    @property
    def template(self) -> Any:
        """The mixture or search whose parameters say what to fit."""
        return self.estimator._member().estimator if self.is_detector else self.estimator

    @property
    def best(self) -> Any:
        """The fitted `GaussianMixture`."""
        fitted = self.estimator.gmm_ if self.is_detector else self.estimator
        return getattr(fitted, "best_estimator_", fitted)

    def prepare(self, alone: bool) -> None:
        """Check an unfitted copy's parameters, and settle those that groups need settled."""
        own = self.estimator
        own._validate_params()
        if self.is_detector and own.n_components is None and own.mixture is None:
            own.n_components = 2 if own.method == GroupProbability.method else _DETECTOR_COMPONENTS
        template = self.template
        if not isinstance(template, GaussianMixture | GaussianMixtureSearch):
            raise ValueError(
                f"PerGroup cannot fit a detector whose mixture is a {type(template).__name__}. Use "
                "a GaussianMixture: `pooling` gives each group a prior."
            )
        if np.any(template.noise) or getattr(template, "frozen", None):
            name = "noise" if np.any(template.noise) else "frozen"
            raise ValueError(
                f"PerGroup cannot fit mixtures with `{name}`. Leave that parameter out."
            )
        if alone and self.is_detector and (self._by_odds or own.max_group_weight is not None):
            raise ValueError(
                'method="component" and max_group_weight need the same light components in every '
                'group, which pooling=0 does not give. Use pooling="auto".'
            )

    def values_a_mixture(self, d: int, alone: bool) -> int:
        """At least how many floats a group's mixture takes, on d numeric features."""
        # Each component holds a whole matrix or a whole diagonal, whatever it shares with others.
        sizes = [
            k * (1 + d + (d if kind.structure and not kind.structure.dense else d * d))
            for k, kind in Member(self.template).grid
        ]
        return max(sizes) if alone else min(sizes)

    def fitter(self, strength: float, n_rows: int) -> Fitter:
        """For the fitted estimator's groups. With a strength of 0, each is fitted alone."""
        best, template, mixture = self.best, self.template, Member(self.best).mixture
        encoding = best._encoding
        prior = replace(best._prior or Prior.fixed(best.reg_covar), row_weight=1.0)
        grid = [(k, model) for k, _, model in template._grid_for(encoding)]
        m_steps = [
            # Only whole matrices can leave out a direction without variance.
            GroupMStep(
                k, replace(model, prior=prior if _is_dense(model) else replace(prior, null=None))
            )
            for k, model in [(mixture.k, mixture.model), *(() if strength else grid)]
        ]
        whole, tol = as_one_group(mixture), None if isinstance(template.tol, str) else template.tol
        small = is_small(n_rows, max(each.k for each in m_steps), encoding.n_numeric)
        shared = whole, m_steps, tol, template.max_iter, EStep.of(encoding, small)
        if strength:
            return Pooled(*shared, GroupPrior(whole, Strengths.equal(strength)))
        given = getattr(template, "means_init", None) is not None and grid[0][0] == mixture.k
        criterion = getattr(template, "criterion", "bic")
        return Alone(*shared, range(1, len(m_steps)), criterion, given)

    def alarm_score(self, small: bool | None = None) -> AlarmScore:
        detector, density = self.estimator, Member(self.best).density
        (marked,) = detector._formula.marked([density])
        e_step, markdown = EStep.of(detector._encoding, small), density.offsets - marked.offsets
        return AlarmScore(e_step, detector.light_[0], markdown, self._by_odds)

    def calibration(self, fitter: Fitter, n_rows: IntArray, seed: int) -> Calibration | None:
        """None unless a detector's threshold depends on the rows."""
        if not self.is_detector or self._by_odds:
            return None
        detector, rule = self.estimator, type(self.estimator._rule)
        threshold = detector._threshold(rule)
        cut = {"deviations": threshold} if rule is Deviations else {"share": 1 - threshold}
        score = self.alarm_score(fitter.e_step.small)
        return Calibration.of(score, n_rows, seed, novelty=detector.novelty, **cut)

    def for_group(self, models: GroupModels, group: int) -> Any:
        """A copy that has one group's model. The position after the last group is for any other."""
        gmm = copy.deepcopy(self.best)
        if group == len(models.groups) or models.failed[group]:
            return copy.deepcopy(self.estimator) if self.is_detector else gmm
        mixture, prior = models.mixture(group), gmm._prior
        gmm.set_params(**mixture.settings)
        gmm._assign(codec.to_attributes(mixture))
        gmm._remember(mixture, None)
        gmm._prior = prior
        gmm.weight_seen_, gmm.n_iter_ = float(models.sizes[group]), int(models.n_iter[group])
        gmm.converged_ = bool(models.outcomes[group] == Outcome.CONVERGED)
        gmm.lower_bound_ = float(models.lower_bounds[group])
        gmm.lower_bounds_ = [gmm.lower_bound_]
        if not self.is_detector:
            return gmm
        assert models.offsets is not None
        detector, offset = copy.deepcopy(self.estimator), float(models.offsets[group])
        if isinstance(rule := detector._rule, Deviations):
            detector._rule = replace(rule, mode=rule.mode + offset - detector.offset_)
        if not detector.light_[0].any():  # a search may have chosen another number of components
            detector.light_ = [np.zeros(mixture.k, bool)]
            leads = [np.zeros(mixture.k)]
            detector._formula = replace(detector._formula, light=detector.light_, leads=leads)
        detector.gmms_, detector.offset_ = [gmm], offset
        return detector

    @property
    def _by_odds(self) -> bool:
        return self.estimator.method == GroupProbability.method


def _is_dense(model: Model) -> bool:
    structure = ModelType(model.settings["covariance_type"]).structure
    return bool(structure and structure.dense)
