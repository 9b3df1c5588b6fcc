"""One mixture of all classes' components, fitted to a sample of labelled and unlabelled rows.

A labelled row has a log-odds of -inf for the components of the other classes, so ordinary EM keeps
it in its own. With few labels the likelihood has many optima, and the highest is often not the one
that the labels mean. So EM runs from several starts, and the labelled rows choose among the fits.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskgmm._classification.bayes_rule import Bayes, Rule, posterior
from daskgmm._classification.class_mixtures import Template
from daskgmm._em.fit import fit_many
from daskgmm._em.m_step import MStep
from daskgmm._em.spec import Candidate, FitSpec
from daskgmm._em.tables import Fittable, Held
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture, log
from daskgmm._model.registry import ModelType
from daskgmm._starts.classic import Given
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary, survey
from daskgmm._types import NO_CLASS, FloatArray, IntArray, Rows

UNLABELLED = -1  # in the place of a row's class
FEW_ERRORS = 0.02  # of the labelled rows; no other fit can be much better than one with so few

# Simpler covariances have fewer optima, so they can lead a full one to the classes.
_SIMPLER_TYPES = "diag", "tied"
# A component that holds less of a labelled row could wander into another class, and is dropped.
_LEAST_VOTES = 0.5
_ROUGH_TOL = 1e-3  # in log-likelihood a row, until the best fit is known
_ROUGH_STEPS = 30
_FINAL_TOL = 1e-4
_FINAL_STEPS = 2  # each is many accelerated ones


@dataclass(frozen=True)
class JointRule(Rule):
    """Bayes' rule, where each class is a run of one mixture's components."""

    class_labels: Sequence[Hashable]
    density: Density
    owners: IntArray  # (k,), ascending: the class of each component

    @property
    def labels(self) -> list[Hashable]:
        return list(self.class_labels)

    def log_joint(self, rows: Rows) -> FloatArray:
        proba = self.density.responsibilities(rows)
        if len(self.owners) > len(self.class_labels):
            proba = np.add.reduceat(proba, np.flatnonzero(np.diff(self.owners, prepend=-1)))
        return log(proba)


@dataclass(frozen=True)
class JointFit:
    table: Fittable
    rows: Rows
    classes: IntArray  # for each row, its class's position or `UNLABELLED`
    clustering: Template  # of as many components as all classes may have together
    seed: int

    def best(self, supervised: Bayes) -> JointRule:
        """The fit with the fewest errors on the labelled rows. Earlier ones win a tie."""
        fits = []
        for mixture, owners in self._fits(supervised):
            rule = JointRule(supervised.labels, mixture.density, owners)
            wrong = rule.classes(self.rows[self._known])[0] != self.classes[self._known]
            fits.append((wrong.sum(), mixture, owners))
            if wrong.mean() <= FEW_ERRORS:
                break
        _, mixture, owners = min(fits, key=lambda fit: fit[0])
        final = self._converged(mixture, owners, final=True)
        return JointRule(supervised.labels, final.density, owners)

    def _fits(self, supervised: Bayes) -> Iterator[tuple[Mixture, IntArray]]:
        """A rough fit for each start and path, with the class of each of its components."""
        for owners, start in self._starts(supervised):
            for first, *later in _paths(self.clustering.grid[0][1]):
                mixture = self._converged(self._mixture_of(start, first, None), owners)
                for kind in later:
                    shares = mixture.density.responsibilities(self._knowing_classes(owners))
                    mixture = self._converged(self._mixture_of(shares, kind, mixture), owners)
                yield mixture, owners

    def _starts(self, supervised: Bayes) -> Iterator[tuple[IntArray, FloatArray]]:
        """Each start's class for each component, and the rows' (k, n) shares in the components."""
        # A fit to the labelled rows knows nothing of a column that they all lack.
        unknown = np.isnan(self.rows.values[self._known]).all(axis=0)
        rows = replace(self.rows, values=np.where(unknown, np.nan, self.rows.values))
        by_class = posterior(supervised.log_joint(rows))
        by_class[:, self._known] = np.arange(len(by_class))[:, None] == self.classes[self._known]
        wanted = min(self.clustering.most_components, int(self._known.sum()))
        if wanted > len(by_class) and (start := self._by_clusters(by_class, wanted)):
            yield start
        parts = [
            own * density.responsibilities(rows)
            for own, density in zip(by_class, supervised.densities.values(), strict=True)
        ]
        yield np.repeat(np.arange(len(parts)), list(map(len, parts))), np.concatenate(parts)

    def _by_clusters(self, by_class: FloatArray, k: int) -> tuple[IntArray, FloatArray] | None:
        """Few labels cannot place several components a class, but the clusters of all rows can.

        A cluster goes to the class of most of its labelled rows. None if a class then has none.
        """
        template = self.clustering.limited(min(k, len(self._summary.drawn)))
        (result,) = fit_many(self._held(self.rows), [template.spec(self._summary, self.seed)])
        labelled = result.mixture.density.responsibilities(self.rows[self._known])
        votes = by_class[:, self._known] @ labelled.T
        kept = np.flatnonzero(votes.sum(axis=0) >= _LEAST_VOTES)
        owners = votes[:, kept].argmax(axis=0)
        if len(np.unique(owners)) < len(by_class):
            return None
        order = np.argsort(owners, kind="stable")
        return owners[order], result.mixture[kept[order]].density.responsibilities(self.rows)

    def _mixture_of(self, shares: FloatArray, kind: ModelType, before: Mixture | None) -> Mixture:
        m_step = MStep(kind.for_rows(self._summary, len(shares)))
        filled = before.density.impute(self.rows) if before and self.rows.has_missing else None
        return m_step.update_from(self.rows.values, shares * self.rows.explicit_weights(), filled)

    def _converged(self, start: Mixture, owners: IntArray, final: bool = False) -> Mixture:
        rows, summary = self._knowing_classes(owners), self._summary
        weights = rows.explicit_weights()
        sample = Sample(rows.values, weights, weights / summary.row_weight, offsets=rows.offsets)
        spec = FitSpec(
            replace(summary, drawn=sample, complete=True),
            [Candidate(MStep(start.model), Given(start))],
            self.seed,
            tol=_FINAL_TOL if final else _ROUGH_TOL,
            max_iter=_FINAL_STEPS if final else _ROUGH_STEPS,
            accelerate=final,
        )
        return fit_many(self._held(rows), [spec])[0].mixture

    def _knowing_classes(self, owners: IntArray) -> Rows:
        offsets = np.zeros((len(self.rows), len(owners)))
        offsets[self._known] = np.where(self.classes[self._known, None] == owners, 0.0, -np.inf)
        return replace(self.rows, offsets=offsets)

    def _held(self, rows: Rows) -> Held:
        return Held(self.table, {NO_CLASS: rows})

    @cached_property
    def _known(self) -> np.ndarray:
        return self.classes != UNLABELLED

    @cached_property
    def _summary(self) -> DataSummary:
        return survey(self._held(self.rows), self.seed)[NO_CLASS]


def _paths(kind: ModelType) -> list[list[ModelType]]:
    """The covariance types that EM goes through on the way to this one, the longest way first."""
    if not (kind.structure and kind.structure.dense):
        return [[kind]]
    steps = list(dict.fromkeys([*map(ModelType, _SIMPLER_TYPES), kind]))
    return [steps[first:] for first in range(len(steps))]
