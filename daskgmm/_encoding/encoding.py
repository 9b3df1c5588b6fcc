"""From a user's features to a model's columns, and back.

A model's row has the numeric features first, in their order, and then a code for each categorical
column. A log-scaled feature takes one place in each part: its logarithm, which is missing where the
value is 0, and a code that says whether it is 0.

A code is a slot in one table for all columns. Each column has a slot for each level, and a last one
for all else: a pooled or unseen level, or a negative value of a log-scaled feature.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from daskgmm._encoding.levels import MAX_LEVELS, Levels
from daskgmm._encoding.slots import CodedColumn, Slots
from daskgmm._types import BoolArray, FloatArray, InputError, IntArray, Rows, checked

ZERO, POSITIVE, NEGATIVE = range(3)  # the slots of a log-scaled feature


@dataclass(frozen=True)
class Encoding:
    names: tuple[Hashable, ...]  # of the features
    categories: Mapping[int, Levels] = field(default_factory=dict)  # by feature
    log_scaled: Mapping[int, Levels] = field(default_factory=dict)  # its levels: ZERO and POSITIVE
    implied: tuple[int, ...] = ()  # the categories that another one determines

    @property
    def is_plain(self) -> bool:
        """Whether the features are the model's columns as they stand."""
        return not self.categories and not self.log_scaled

    @cached_property
    def numeric(self) -> list[int]:
        """The features that the first columns hold."""
        return [i for i in range(len(self.names)) if i not in self.categories]

    @property
    def n_numeric(self) -> int:
        return len(self.names) - len(self.categories)

    @cached_property
    def coded(self) -> dict[int, Levels]:
        """By feature, in the order of the last columns."""
        return dict(sorted({**self.categories, **self.log_scaled}.items()))

    @property
    def column_names(self) -> list[Hashable]:
        return [self.names[i] for i in (*self.numeric, *self.coded)]

    @cached_property
    def number_column(self) -> dict[int, int]:
        """By feature."""
        return {feature: column for column, feature in enumerate(self.numeric)}

    @cached_property
    def code_column(self) -> dict[int, int]:
        """By feature."""
        return {feature: self.n_numeric + i for i, feature in enumerate(self.coded)}

    @cached_property
    def starts(self) -> IntArray:
        """Each coded column's first slot, and then the number of slots."""
        return np.cumsum([0, *(len(levels) + 1 for levels in self.coded.values())])

    def slots(self, feature: int) -> slice:
        """Those of a feature's levels, without its last slot."""
        first = int(self.starts[self.code_column[feature] - self.n_numeric])
        return slice(first, first + len(self.coded[feature]))

    @cached_property
    def slot_table(self) -> Slots:
        columns = (
            CodedColumn(
                self.names[i], levels, self.slots(i), i in self.log_scaled, i in self.implied
            )
            for i, levels in self.coded.items()
        )
        return Slots(list(columns))

    def encode(self, rows: Rows) -> Rows:
        """From rows of the features, in which a category is its level's key."""
        if self.is_plain:
            return rows
        values = np.empty((len(rows), self.n_numeric + len(self.coded)), order="F")
        has_missing = rows.has_missing
        for feature, column in self.number_column.items():
            values[:, column] = rows.values[:, feature]
        for feature, column in self.code_column.items():
            if feature in self.categories:
                own = rows.values[:, feature]
                levels = self.categories[feature].find(own)
            else:
                own = values[:, self.number_column[feature]].copy()
                levels = np.where(own > 0, POSITIVE, np.where(own < 0, NEGATIVE, ZERO))
                values[:, self.number_column[feature]] = np.log(np.where(own > 0, own, np.nan))
                has_missing = has_missing or bool((own <= 0).any())
            values[:, column] = levels + self.slots(feature).start
            if rows.has_missing:
                values[np.isnan(own), column] = np.nan
        return Rows(values, rows.weights, has_missing)

    def decode(self, values: FloatArray) -> FloatArray:
        """The features, in which a category is its level's position.

        A negative value of a log-scaled feature cannot be recovered.
        """
        if self.is_plain:
            return values
        features = np.empty((len(values), len(self.names)), order="F")
        features[:, self.numeric] = values[:, : self.n_numeric]
        for feature, column in self.code_column.items():
            levels = values[:, column] - self.slots(feature).start
            if feature in self.log_scaled:
                levels = np.where(levels == ZERO, 0.0, np.exp(features[:, feature]))
            features[:, feature] = levels
        return features

    def has_negative(self, values: FloatArray) -> BoolArray:
        """(n,): which of a model's rows had a negative value in a log-scaled feature."""
        columns = [self.code_column[feature] for feature in self.log_scaled]
        slots = [self.slots(feature).start + NEGATIVE for feature in self.log_scaled]
        return np.asarray((values[:, columns] == slots).any(axis=1))

    def extended(self, later: Encoding, kept: float) -> Encoding:
        """With the levels of later rows too. Earlier rows keep a share of their weight."""
        categories = {
            i: fitted_levels(Levels.join([own * kept, later.categories[i]]), self.names[i])
            for i, own in self.categories.items()
        }
        log_scaled = {
            i: Levels.join([own * kept, later.log_scaled[i]]) for i, own in self.log_scaled.items()
        }
        return replace(self, categories=categories, log_scaled=log_scaled)

    def with_least_share(self, share: float) -> Encoding:
        categories, log_scaled = (
            {i: replace(own, least_share=share) for i, own in some.items()}
            for some in (self.categories, self.log_scaled)
        )
        return replace(self, categories=categories, log_scaled=log_scaled)

    def only(self, feature: int) -> Encoding:
        """The encoding of one numeric feature alone."""
        log_scaled = {0: self.log_scaled[feature]} if feature in self.log_scaled else {}
        return Encoding((self.names[feature],), {}, log_scaled)

    def to_fields(self) -> dict[str, Any] | None:
        """As the saved format has it."""
        kinds = {"categories": self.categories, "amounts": self.log_scaled}
        saved = {
            kind: {
                i: {f.name: getattr(own, f.name) for f in fields(own)} for i, own in some.items()
            }
            for kind, some in kinds.items()
        }
        return (
            None if self.is_plain else saved | ({"implied": self.implied} if self.implied else {})
        )

    @classmethod
    def from_fields(cls, saved: Mapping[str, Any] | None, names: tuple[Hashable, ...]) -> Encoding:
        saved = dict(saved or {})
        implied = tuple(saved.pop("implied", ()))
        kinds = {
            kind: {i: Levels(**own) for i, own in some.items()} for kind, some in saved.items()
        }
        encoding = cls(names, kinds.get("categories", {}), kinds.get("amounts", {}), implied)
        if not encoding.coded.keys() <= set(range(len(names))):
            raise ValueError("levels do not describe the features")
        for feature, levels in encoding.coded.items():
            checked(
                levels.weights, "weights", (2 if feature in encoding.log_scaled else len(levels),)
            )
        return encoding


def fitted_levels(tally: Levels, name: Hashable) -> Levels:
    """The levels that a model tells apart."""
    return tally.commonest(MAX_LEVELS).ascending(name)


def zero_levels(zeros: float, positives: float, n_rows: float) -> Levels:
    """The two levels of a log-scaled feature, from the weights of its rows."""
    return Levels(np.array([ZERO, POSITIVE]), np.array([zeros, positives], float), n_rows)


def check_not_negative(name: Hashable, values: FloatArray) -> None:
    if (least := np.fmin.reduce(values, initial=0)) < 0:
        raise InputError(
            f"Column {name!r} is a log feature, but holds the negative value {least:g}. Correct or "
            "drop such rows, or fit with the column left out of log_features."
        )
