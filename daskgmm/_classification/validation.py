"""Chooses the discriminants by cross-validation on a sample, and fits them to all rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import compress
from operator import add

import numpy as np

from daskgmm._classification.coordinates import Coordinates, Points, pieces
from daskgmm._classification.discriminants import (
    CellSums,
    Discriminant,
    Partition,
    Recipe,
    affordable_recipes,
    cell_centres,
    fit_discriminant,
)
from daskgmm._classification.ensemble import Ensemble
from daskgmm._classification.folds import Folds
from daskgmm._classification.relevance import relevant_coordinates
from daskgmm._classification.stacking import MIXTURE_ENTRIES, HeldOut, Stack
from daskgmm._em.tables import Fittable, Held
from daskgmm._summaries.queries import QueryBatch
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import BoolArray, FloatArray, Rows

# Models are dropped for as long as the held-out log-loss rises by less than this in all.
_TOLERANCE = 0.001

Centres = Mapping[Partition, FloatArray]  # of one class's cells


def fit_ensemble(
    table: Fittable,
    summaries: Sequence[DataSummary],
    folds: Folds,
    of_mixtures: FloatArray,
    with_discriminants: bool,
) -> Ensemble:
    """Calibrate the classes' mixtures by their held-out evidence, and add what helps them."""
    held = np.concatenate([np.flatnonzero(each) for each in folds.held_out()])
    targets = folds.targets(held)
    mixtures_only = HeldOut.of(of_mixtures, [], targets)
    calibration = mixtures_only.fit()
    alone = Ensemble(folds.log_shares, calibration, calibration)
    if not with_discriminants or mixtures_only.loss(calibration) <= _TOLERANCE:
        return alone
    coordinates = Coordinates.of(folds.values, folds.weights, summaries[0].encoding.n_numeric)
    points, rows = Points(coordinates, folds.values), folds.rows_per_weight[folds.classes]
    points.relevant = relevant_coordinates(points["ranks"], folds.classes, rows * folds.weights)
    coordinates = replace(coordinates, relevant=points.relevant)
    if not (recipes := affordable_recipes(coordinates, len(summaries))):
        return alone
    trials = _Trials(folds, points)
    by_fold = [trials.held_out_evidence(recipes, each) for each in folds.held_out()]
    held_out = HeldOut.of(of_mixtures, list(np.concatenate(by_fold, axis=2)), targets)
    limit = held_out.loss(stack := held_out.fit()) + _TOLERANCE
    if mixtures_only.loss(calibration) <= limit:
        return alone
    slowest_first = np.roll(np.arange(len(stack.weights))[::-1], MIXTURE_ENTRIES).tolist()
    kept, stack = held_out.pruned(stack, slowest_first, limit)
    weights = np.bincount(kept, stack.weights, len(held_out.evidence))
    own, others = np.split(weights, [MIXTURE_ENTRIES])
    if not (recipes := list(compress(recipes, others))):
        return alone
    stack = Stack(np.append(own, others[others > 0]), stack.biases)
    discriminants = _fit_to_all_rows(table, summaries, coordinates, trials, recipes)
    return Ensemble(folds.log_shares, calibration, stack, discriminants, coordinates)


@dataclass(frozen=True)
class _Trials:
    """Fits recipes to some rows of the sample."""

    folds: Folds
    points: Points

    def held_out_evidence(self, recipes: Sequence[Recipe], held: BoolArray) -> FloatArray:
        """(recipes, classes, held rows)"""
        sums = {
            partition: [CellSums.of(*each) for each in self.cut(partition, ~held)]
            for partition in _partitions(recipes)
        }
        found = []
        for recipe in recipes:
            model = fit_discriminant(recipe, sums[recipe.partition], self.folds.rows_per_weight)
            found.append(model.evidence(self.points[model.view][:, held]))
        return np.array(found)

    def cut(self, partition: Partition, used: BoolArray) -> Iterator[tuple[FloatArray, ...]]:
        """For each class: the points and weights of the rows used, and the cells' centres."""
        folds, n_classes = self.folds, len(self.folds.class_weights)
        rows = np.flatnonzero(used)
        by_class = np.split(rows, np.searchsorted(folds.classes[rows], np.arange(1, n_classes)))
        for own, rows_per_weight in zip(by_class, folds.rows_per_weight, strict=True):
            points, weights = self.points[partition.view].take(own, axis=1), folds.weights[own]
            n_rows = weights.sum() * rows_per_weight
            yield (
                points,
                weights,
                cell_centres(points, weights, n_rows, partition.n_cells, n_classes),
            )


@dataclass(frozen=True)
class _SumsByPartition:
    sums: Sequence[CellSums]

    def __add__(self, other: _SumsByPartition) -> _SumsByPartition:
        return _SumsByPartition(list(map(add, self.sums, other.sums)))


@dataclass(frozen=True)
class _CellQuestion:
    """What a scan asks of one class's rows."""

    coordinates: Coordinates
    centres: Centres

    @property
    def size(self) -> int:
        return sum(each.size * each.shape[1] for each in self.centres.values())

    def __call__(self, rows: Rows) -> _SumsByPartition:
        widest = max(each.shape[1] for each in self.centres.values())
        return reduce(add, (self._of_piece(rows[piece]) for piece in pieces(len(rows), widest)))

    def _of_piece(self, rows: Rows) -> _SumsByPartition:
        points, weights = Points(self.coordinates, rows.values), rows.explicit_weights()
        return _SumsByPartition(
            [CellSums.of(points[p.view], weights, centres) for p, centres in self.centres.items()]
        )


def _fit_to_all_rows(
    table: Fittable,
    summaries: Sequence[DataSummary],
    coordinates: Coordinates,
    trials: _Trials,
    recipes: Sequence[Recipe],
) -> list[Discriminant]:
    """The cells come from the sample. Their moments take one scan, unless it has every row."""
    partitions, everything = _partitions(recipes), np.ones(len(trials.folds.classes), bool)
    centres = {p: [each for *_, each in trials.cut(p, everything)] for p in partitions}
    questions = [
        (summary.selection, _CellQuestion(coordinates, {p: centres[p][place] for p in partitions}))
        for place, summary in enumerate(summaries)
    ]
    if all(summary.complete for summary in summaries):
        table = Held(table, {each.selection.group: each.drawn.rows for each in summaries})
    answers = table.scan(QueryBatch(questions))
    by_class = [
        [own * (weight / summaries[place].weight) for own in answers[place].sums]
        for place, weight in enumerate(trials.folds.class_weights)
    ]
    sums = dict(zip(partitions, zip(*by_class, strict=True), strict=True))
    return [fit_discriminant(r, sums[r.partition], trials.folds.rows_per_weight) for r in recipes]


def _partitions(recipes: Sequence[Recipe]) -> list[Partition]:
    return list(dict.fromkeys(recipe.partition for recipe in recipes))
