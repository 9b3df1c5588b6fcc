"""The fitted models of all groups, and what is asked of them one group at a time."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskgmm._anomaly.scores import Verdict
from daskgmm._encoding.encoding import Encoding
from daskgmm._encoding.keys import GroupLabels
from daskgmm._groups.e_step import EStep
from daskgmm._groups.em import Outcome
from daskgmm._groups.m_step import GroupMStep
from daskgmm._groups.mixtures import Mixtures
from daskgmm._groups.ordinary import as_mixture
from daskgmm._groups.scoring import GroupedDensity
from daskgmm._groups.thresholds import AlarmScore
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import ModelType
from daskgmm._types import BoolArray, FloatArray, IntArray, checked

NOTES = {
    Outcome.CONVERGED: "",
    Outcome.NOT_CONVERGED: "did not converge in max_iter iterations",
    Outcome.NO_ROWS: "has the model of all rows: all its rows were skipped",
    Outcome.FEW_ROWS: "has the model of all rows: too few distinct rows for its own",
    Outcome.EMPTY_COLUMN: "has the model of all rows: a column has no values",
    Outcome.SINGULAR: "has the model of all rows: its own has a singular covariance",
}


@dataclass(frozen=True)
class GroupModels:
    """Arrays of G + 1 end with the model of all rows, which any other key gets."""

    groups: GroupLabels
    encoding: Encoding
    candidates: Sequence[Mapping[str, Any]]  # the `settings` that the mixtures have
    mixtures: Mixtures  # (G + 1,)
    chosen: IntArray  # (G + 1,): each mixture's position among the candidates
    offsets: FloatArray | None  # (G + 1,): a detector's thresholds
    sizes: FloatArray  # (G,): the weight of each group's rows
    outcomes: IntArray  # (G,)
    n_iter: IntArray  # (G,)
    lower_bounds: FloatArray  # (G,): the mean log-likelihood at the last iteration

    @property
    def density(self) -> GroupedDensity:
        return GroupedDensity(self.groups, self.mixtures, EStep.of(self.encoding), self.encoding)

    @property
    def failed(self) -> BoolArray:
        return self.outcomes >= Outcome.NO_ROWS

    def mixture(self, group: int) -> Mixture:
        settings = dict(self.candidates[self.chosen[group]])
        k = settings.pop("n_components")
        model = ModelType(**settings).for_columns(self.encoding)
        return as_mixture(self.mixtures[[group]], GroupMStep(k, model))

    def with_offset(self, offset: float) -> GroupModels:
        """With the threshold of the model of all rows, for groups without their own."""
        own = offset if self.offsets is None else self.offsets[:-1]
        return replace(self, offsets=np.append(np.where(self.failed, offset, own), offset))

    def to_fields(self) -> dict[str, Any]:
        """As the saved format has it."""
        return vars(self.mixtures) | {
            "labels": list(self.groups.labels),
            "candidates": list(self.candidates),
            **{name: getattr(self, name) for name in _BY_GROUP},
        }

    @classmethod
    def from_fields(
        cls, fields: Mapping[str, Any], by: Sequence[Hashable], encoding: Encoding
    ) -> GroupModels:
        groups = GroupLabels(tuple(by), fields["labels"])
        if len(by) != len(groups.labels):
            raise ValueError("the labels do not describe the columns of the keys")
        n, d, candidates = len(groups), encoding.n_numeric, fields["candidates"]
        k, q = (
            max(own.get(name, 0) for own in candidates) for name in ("n_components", "n_factors")
        )
        matrices = (n + 1, k, d, d)[: max(fields["covariances"].ndim, 3)]
        shapes = {
            "weights": (n + 1, k),
            "means": (n + 1, k, d),
            "covariances": matrices,
            "factors": matrices,
            "proba": (n + 1, k, int(encoding.starts[-1])),
            "loadings": (n + 1, k, q, d),
        }
        mixtures = Mixtures(*(checked(fields[name], name, shape) for name, shape in shapes.items()))
        models = cls(groups, encoding, candidates, mixtures, *map(fields.get, _BY_GROUP))  # type: ignore[arg-type]
        for name in _BY_GROUP:
            length = n + 1 if name in ("chosen", "offsets") else n
            if fields.get(name) is not None and fields[name].shape != (length,):
                raise ValueError(f"{name} does not describe the groups")
        known = (
            np.isin(models.chosen, range(len(candidates))),
            np.isin(models.outcomes, list(NOTES)),
        )
        if not all(map(np.all, known)) or len(np.unique(groups.keys)) < n:
            raise ValueError("the groups' labels, candidates or outcomes are damaged")
        return models


_BY_GROUP = "chosen", "offsets", "sizes", "outcomes", "n_iter", "lower_bounds"


@dataclass(frozen=True)
class GroupedVerdict:
    """A detector's columns for `KeyedRows`, with each row held against its group's threshold."""

    density: GroupedDensity
    score: AlarmScore
    offsets: FloatArray  # (G + 1,)

    @property
    def about_zero(self) -> Verdict:
        """The verdict on each row's score less its threshold."""
        return Verdict(self._margins, 0.0, self.density.encoding)

    def scores(self, keyed: Any) -> list[np.ndarray]:
        (margins,) = self.about_zero.margins(keyed)
        return [margins + self.offsets[self.density.groups.find(keyed.keys)]]

    def _margins(self, keyed: Any) -> FloatArray:
        rows = self.density.sorted(keyed)
        return rows.unsorted(self.score(rows, self.density.mixtures) - self.offsets[rows.groups])
