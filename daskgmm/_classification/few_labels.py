"""Semi-supervised fits: each row without a label is shared among the classes by Bayes' rule.

The rule comes from EM on a sample. The scans then share out all unlabelled rows by it, and the
classes are fitted as if those rows had come with labels and weights.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from daskgmm._classification.bayes_rule import Bayes, Rule, posterior
from daskgmm._classification.class_mixtures import ClassRows, Template, bayes_of
from daskgmm._classification.folds import N_FOLDS
from daskgmm._classification.joint_mixture import FEW_ERRORS, UNLABELLED, JointFit
from daskgmm._em.fit import fit_many
from daskgmm._em.tables import Fittable, Held, Regrouped
from daskgmm._engine.input.blocks import join_rows
from daskgmm._engine.warning import warn
from daskgmm._summaries.sample import Sample
from daskgmm._summaries.summary import DataSummary, Pool, pooled, survey
from daskgmm._types import Groups, Rows

Summaries = dict[Hashable, DataSummary]

_SAMPLE_ROWS = 2**15  # that the rule is found on; more would sharpen it, and take longer
_FEWEST_ROWS = 200  # that a class keeps in that sample, so that the unlabelled do not drown it
_MOST_SCORES = 2**23  # one for each row of the sample and each component
_LEAST_SHARE = 1e-4  # a class that has less of a row is spared the work
_TRACE = 1e-3  # of one row: what all unlabelled rows weigh in a fit to the labelled ones
_CLEAR_LOSS = 1.5  # standard errors by which the unlabelled rows must harm, to be left out


def unlabelled_among(labels: Collection[Hashable]) -> list[Hashable]:
    """The labels that mean no class: None, and -1 unless others are negative or all are ±1."""
    negative = [label for label in labels if isinstance(label, Real) and label < 0]
    found: list[Hashable] = [None] if None in labels else []
    is_a_sign = set(labels) - {None} == {-1, 1}
    if "-1" in labels and not any(re.fullmatch(r"-(?!1$)\d+|1", str(each)) for each in labels):
        return [*found, "-1"]  # Dask turns -1 into text in a column of text
    return [*found, -1] if negative == [-1] and not is_a_sign else found


def warn_of_minus_one(found: Summaries) -> None:
    if -1 not in unlabelled_among(found) or 0 not in found:
        return
    if (share := found[-1].n_rows / sum(each.n_rows for each in found.values())) > 0.5:
        warn(
            f"Class -1 holds {share:.0%} of the rows, and is fitted as a class. If it marks rows "
            "without a label, pass semi_supervised=True."
        )


def with_unlabelled(
    table: Fittable,
    found: Summaries,
    templates: Mapping[Hashable, Template],
    clustering: Template,
    seed: int,
) -> ClassRows:
    """The classes with their shares of the unlabelled rows, unless those mislead.

    It takes one scan. `clustering` has as many components as all classes together.
    """
    alone = ClassRows.of(table, [found[label] for label in templates])
    n_components = clustering.most_components
    groups = _sample(found, _MOST_SCORES // n_components, np.random.default_rng((seed, 5)))
    labelled = {label: groups.pop(label) for label in templates}
    unlabelled = _joined(list(groups.values()))
    whole = Pool(list(found.values())).whole
    sizes = [each.most_components for each in templates.values()]
    by_size = {k: clustering.limited(k) for k in set(sizes)}
    plain = [by_size[k] for k in sizes]
    supervised = _Supervised(table, plain, unlabelled, whole, seed)
    start = supervised.fit(labelled)
    rule: Rule = start
    rows = _joined([*labelled.values(), unlabelled])
    # With thousands of classes no sample is small enough, and this rule is EM's only step.
    if len(rows) * n_components <= 2 * _MOST_SCORES:
        sizes = [*map(len, labelled.values()), len(unlabelled)]
        classes = np.repeat([*range(len(labelled)), UNLABELLED], sizes)
        rule = JointFit(table, rows, classes, clustering, seed).best(start)
        if supervised.clearly_beats(rule, labelled):
            warn(
                "Only the labelled rows are fitted, because clearly more of them are misclassified "
                "if the unlabelled rows take part. The classes are not this table's clusters. A "
                "larger n_components may let the unlabelled rows help."
            )
            return alone
    shared = Regrouped(table, sharing := _Sharing(rule))
    summaries = _counted(survey(shared, seed), whole)
    total = sum(each.weight for label, each in found.items() if label not in templates)
    parts = sharing.shares(unlabelled)
    scale = total / unlabelled.explicit_weights().sum()
    samples = [[_as_sample(parts[c], scale, whole)] if c in parts else [] for c in templates]
    return ClassRows(shared, [summaries[c] for c in templates], table, alone.labelled, samples)


@dataclass(frozen=True)
class _Sharing:
    """Adds each unlabelled row to the classes, with its weight times their probabilities."""

    rule: Rule

    def __call__(self, groups: Groups) -> Groups:
        labels = set(self.rule.labels)
        shared = {label: rows for label, rows in groups.items() if label in labels}
        if others := [rows for label, rows in groups.items() if label not in labels]:
            for label, rows in self.shares(_joined(others)).items():
                shared[label] = _joined([shared[label], rows]) if label in shared else rows
        return shared

    def shares(self, rows: Rows) -> Groups:
        """Each class's part of these rows, if it has any."""
        entries = []
        for start, piece in self.rule.pieces(rows):
            proba = posterior(self.rule.log_joint(piece))
            classes, places = np.nonzero(proba >= _LEAST_SHARE * proba.max(axis=0))
            kept = proba[classes, places]
            entries.append((classes, start + places, kept / np.bincount(places, kept)[places]))
        classes, places, shares = map(np.concatenate, zip(*entries, strict=True))
        labels, order = self.rule.labels, np.argsort(classes, kind="stable")
        weights = rows.explicit_weights()[places] * shares
        by_class = np.split(order, np.searchsorted(classes[order], np.arange(1, len(labels))))
        return {
            label: replace(rows[places[own]], weights=weights[own])
            for label, own in zip(labels, by_class, strict=True)
            if len(own)
        }


@dataclass(frozen=True)
class _Supervised:
    """Fits the classes to labelled rows alone."""

    table: Fittable
    templates: Sequence[Template]
    unlabelled: Rows
    whole: DataSummary
    seed: int

    def fit(self, labelled: Groups) -> Bayes:
        """Each class also gets a trace of unlabelled rows, which shows it every column's range."""
        weights, step = self.unlabelled.explicit_weights(), len(labelled)
        weights = weights * (_TRACE * self.whole.row_weight / weights.sum())
        traces = replace(self.unlabelled, weights=weights)
        groups = {
            label: _joined([rows, traces[place::step]])
            for place, (label, rows) in enumerate(labelled.items())
        }
        held = Held(self.table, groups)
        summaries = pooled(list(_counted(survey(held, self.seed), self.whole).values()))
        specs = [
            template.limited(template.supported_by(summary)).spec(summary, self.seed)
            for template, summary in zip(self.templates, summaries, strict=True)
        ]
        return bayes_of(fit_many(held, specs))

    def clearly_beats(self, rule: Rule, labelled: Groups) -> bool:
        """By McNemar's test on the labelled rows, each of which is held out of one fit."""
        rows, sizes = _joined(list(labelled.values())), list(map(len, labelled.values()))
        classes = np.repeat(np.arange(len(sizes)), sizes)
        theirs = rule.classes(rows)[0] == classes
        if (~theirs).sum() <= max(_CLEAR_LOSS**2, FEW_ERRORS * len(rows)):
            return False
        ours = np.zeros_like(theirs)
        folds = np.where(np.repeat(sizes, sizes) > 1, np.arange(len(rows)) % N_FOLDS, -1)
        for fold in range(N_FOLDS):
            held = folds == fold
            rest = {label: rows[~held & (classes == place)] for place, label in enumerate(labelled)}
            ours[held] = self.fit(rest).classes(rows[held])[0] == classes[held]
        won, lost = (ours & ~theirs).sum(), (theirs & ~ours).sum()
        return bool(won - lost > _CLEAR_LOSS * np.sqrt(won + lost))


def _sample(found: Summaries, most: int, rng: np.random.Generator) -> dict[Hashable, Rows]:
    """The same share of each group, but for small ones. It weighs as the rows that it holds."""
    most, n_rows = min(most, _SAMPLE_ROWS), sum(each.n_rows for each in found.values())
    seen = min(each.drawn.as_seen(each.row_weight).weight / each.weight for each in found.values())
    share, fewest = min(most / n_rows, seen), min(_FEWEST_ROWS, most // (2 * len(found)) + 1)
    groups = {}
    for label, each in found.items():
        size = min(max(round(share * each.n_rows), fewest), each.n_rows)
        groups[label] = each.drawn.thin(size, rng).weighing(each.weight * size / each.n_rows).rows
    return groups


def _as_sample(rows: Rows, scale: float, whole: DataSummary) -> Sample:
    weights = rows.explicit_weights()
    return Sample(rows.values, weights * scale, weights / whole.row_weight)


def _joined(parts: Sequence[Rows]) -> Rows:
    return join_rows([replace(part, weights=part.explicit_weights()) for part in parts])


def _counted(summaries: Summaries, whole: DataSummary) -> Summaries:
    """A survey counts each share of a row as a whole row. This counts the shares as their sum."""
    counted = {}
    for label, old in summaries.items():
        n_rows = max(int(whole.n_rows * old.weight / whole.weight), 1)
        new = replace(old, n_rows=n_rows, repeats=whole.repeats)
        counts = old.drawn.counts * (old.row_weight / new.row_weight)
        counted[label] = replace(new, drawn=replace(old.drawn, counts=counts))
    return counted
