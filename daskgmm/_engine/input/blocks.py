"""Turns one partition into checked rows, by class. This runs in tasks."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from daskgmm._encoding.levels import Factorized, Levels
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.foreign import with_missing
from daskgmm._engine.input.inspection import first_rows, with_other_problems
from daskgmm._engine.input.schema import Schema, each_column, is_text, numbers, type_problem
from daskgmm._kernels.columns import add_power_sums
from daskgmm._types import BoolArray, FloatArray, Groups, InputError, Rows

# Values and weights must be smaller than this, so that sums of their squares stay finite.
LARGEST = 1e100

# Each class in a block costs a call and a result. With fewer rows than this in each, it is cheaper
# to move the rows and scan several partitions as one block.
_FEW_ROWS_PER_CLASS = 32
# Threads share a block in pieces. Smaller pieces than this many values cost more than they gain.
SMALLEST_PIECE = 2**18
# A piece has at most this many values, which bounds the temporary arrays of a query.
LARGEST_PIECE = 2**22
# A cached block is copied if it is a view of arrays that are this many times its own size.
_WASTEFUL_VIEW = 1.1

NOT_ALIGNED = (
    "{name} does not line up with X: {detail}. Make it a column of X and pass the column's name, "
    "or give it the same rows and partitions: take both from one frame, after persist() if it "
    "was shuffled, and with sort=False in dd.from_pandas."
)


@dataclass(frozen=True)
class Digest:
    """A fingerprint of rows that ignores their order and rounding. Digests add up."""

    sums: dict[Hashable, FloatArray]  # by class, (3, d + 1): n, Σx and Σx² of weights and columns
    levels: Mapping[int, Levels] = field(default_factory=dict)  # by feature, until they are encoded

    @classmethod
    def join(cls, digests: Sequence[Digest]) -> Digest:
        sums: dict[Hashable, FloatArray] = {}
        for digest in digests:
            for label, part in digest.sums.items():
                sums[label] = sums[label] + part if label in sums else part
        return cls(sums, _joined_levels([digest.levels for digest in digests]))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.sums.values())

    def matches(self, other: Digest) -> bool:
        if self.sums.keys() != other.sums.keys():
            return False
        for label, own in self.sums.items():
            n, _, squares = own
            tolerance = 1e-12 * np.array([np.zeros_like(n), np.sqrt(n * squares), squares])
            if (abs(own - other.sums[label]) > tolerance).any():
                return False
        return True


@dataclass(frozen=True)
class Block:
    """A decoded partition."""

    groups: Groups
    digest: Digest

    @property
    def n_values(self) -> int:
        return sum(rows.values.size for rows in self.groups.values())

    def __sizeof__(self) -> int:  # Dask's workers use this to account for memory.
        weights = sum(len(rows) for rows in self.groups.values() if rows.weights is not None)
        values = sum(rows.values.nbytes for rows in self.groups.values())
        return values + 8 * weights + 1000 * (1 + len(self.groups))

    def encoded(self, encoder: Encoder) -> Block:
        groups = {label: encoder.encode(rows) for label, rows in self.groups.items()}
        return Block(groups, Digest(self.digest.sums))

    def compacted(self) -> Block:
        """The same block, without views that keep a wider partition in memory."""
        arrays = [a for rows in self.groups.values() for a in (rows.values, rows.weights)]
        owners = {id(owner): owner.nbytes for a in arrays if (owner := _owner(a)) is not None}
        if sum(owners.values()) <= _WASTEFUL_VIEW * self.__sizeof__():
            return self
        return replace(self, groups=copy.deepcopy(self.groups))

    def piece(self, index: int, n_pieces: int) -> Groups:
        if n_pieces == 1:
            return self.groups
        pieces = {
            label: rows[len(rows) * index // n_pieces : len(rows) * (index + 1) // n_pieces]
            for label, rows in self.groups.items()
        }
        return {label: rows for label, rows in pieces.items() if len(rows)}


@dataclass(frozen=True)
class Fragment:
    """A decoded partition with so few rows of each class that a scan joins it with others.

    It is no larger than the smallest piece, so a scan never cuts it.
    """

    decoder: Decoder
    rows: Rows  # not yet checked
    codes: np.ndarray  # positions in `classes`
    classes: list[Any]
    levels: Mapping[int, Levels] = field(default_factory=dict)

    @property
    def n_values(self) -> int:
        return self.rows.values.size

    def __sizeof__(self) -> int:
        return self.rows.values.nbytes + 16 * len(self.rows) + 100 * (10 + len(self.classes))

    def encoded(self, encoder: Encoder) -> Fragment:
        return replace(self, decoder=replace(self.decoder, encoder=encoder), levels={})

    @staticmethod
    def are_few(parts: Sequence[Fragment]) -> bool:
        n_classes = len(set().union(*(part.classes for part in parts)))
        n_rows, n_values = sum(len(p.rows) for p in parts), sum(p.n_values for p in parts)
        return n_rows < _FEW_ROWS_PER_CLASS * n_classes and n_values <= SMALLEST_PIECE

    @staticmethod
    def join(parts: Sequence[Fragment]) -> Block:
        places: dict[Hashable, int] = {}
        codes = [
            np.array([places.setdefault(label, len(places)) for label in part.classes])[part.codes]
            for part in parts
        ]
        rows, kept = join_rows([part.rows for part in parts]), np.ones(sum(map(len, codes)), bool)
        levels = _joined_levels([part.levels for part in parts])
        return parts[0].decoder.block(rows, kept, np.concatenate(codes), list(places), levels)


def _owner(array: Any) -> Any:
    """The array whose memory this one is a view of."""
    while array is not None and isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _joined_levels(parts: Sequence[Mapping[int, Levels]]) -> dict[int, Levels]:
    parts = [part for part in parts if part]
    return {i: Levels.join([part[i] for part in parts]) for i in (parts[0] if parts else ())}


def join_rows(parts: Sequence[Rows]) -> Rows:
    weights = None
    if parts[0].weights is not None:
        weights = np.concatenate([part.explicit_weights() for part in parts])
    values = np.concatenate([part.values for part in parts])
    return Rows(values, weights, any(part.has_missing for part in parts))


@dataclass(frozen=True)
class Decoder:
    """Reads the features of a partition under one policy for missing values."""

    schema: Schema
    missing: str
    keeps_unlabelled: bool = False  # whether rows without a label form the group None
    encoder: Encoder = field(default_factory=Encoder)

    @property
    def large(self) -> bool:
        """Whether its model is so large that a graph should hold it once, for all tasks."""
        return False

    def check_types(self, X: Any) -> None:
        """Refuse, before any scan, numeric features whose type cannot hold numbers."""
        numeric = self.encoder.numeric_part(self.schema)
        dtypes = numeric.dtypes_in(X)
        suspects = [i for i, dtype in enumerate(dtypes) if dtype.kind not in "biuf"]
        problems = [type_problem(numeric.features[i], dtypes[i]) for i in suspects]
        if not any(problems) and not any(is_text(dtypes[i]) for i in suspects):
            return
        rows = first_rows(X, self.schema)
        try:
            if any(problems):
                raise InputError(next(filter(None, problems)))
            numeric.values(rows)  # A text column passes if all its values are missing.
        except InputError as error:
            raise TypeError(self._completed(error, rows)) from None

    def _completed(self, error: InputError, block: Any) -> str:
        return with_other_problems(error.args[0], block, self.schema, self.encoder, self.missing)

    def rows(self, block: Any) -> tuple[Rows, BoolArray | None]:
        """The rows to score and, if some were skipped, which are kept."""
        rows, kept = self.features(block)
        return self.encoder.encode(rows), kept

    def features(self, block: Any) -> tuple[Rows, BoolArray | None]:
        """The same as `rows`, before categories and logarithms are encoded."""
        values, _ = self.encoder.read(self.schema, block)
        missing = None if _within_limits(values) else self._find_missing(values)
        if missing is None:
            return Rows(values), None
        if self.missing == "marginalize":
            return Rows(_with_quiet_nans(values, missing), None, True), None
        kept = np.asarray(~missing.any(axis=1))
        return Rows(values[kept]), kept

    def __call__(self, block: Any, weights: Any = None, labels: Any = None) -> Block | Fragment:
        """Weights and labels are the block's own, or a `Column` that names them."""
        try:
            return self._decode(block, weights, labels)
        except InputError as error:
            if not error.args[0].startswith("Column "):
                raise
            raise InputError(self._completed(error, block)) from None

    def _decode(self, block: Any, weights: Any, labels: Any) -> Block | Fragment:
        values, categorical = self.encoder.read(self.schema, block, compact=True)
        rows = Rows(values)
        kept = np.ones(len(rows), bool) if weights is not None or labels is not None else None
        if kept is not None and weights is not None:
            rows = Rows(rows.values, checked_weights(aligned(block, weights, "sample_weight")))
            kept &= rows.explicit_weights() > 0
        codes, classes = None, [None]
        if kept is not None and labels is not None:
            codes, classes = self._classes(aligned(block, labels, "y"))
            kept &= codes >= 0
        levels = self._tallies(categorical, rows, kept)
        if codes is not None and Fragment.are_few([Fragment(self, rows, codes, classes)]):
            return Fragment(self, rows[kept], codes[kept], classes, levels)
        return self.block(rows, kept, codes, classes, levels)

    def block(
        self,
        rows: Rows,
        kept: BoolArray | None,
        codes: np.ndarray | None,
        classes: list[Any],
        levels: Mapping[int, Levels],
    ) -> Block:
        """The kept rows, checked, and grouped by their positions in `classes`."""
        groups: dict[Hashable, Rows] = {}
        sums: dict[Hashable, FloatArray] = {}
        for label, group in zip(classes, _split(rows, kept, codes, len(classes)), strict=True):
            group, powers = self._checked(group)
            if len(group):
                groups[label] = self.encoder.encode(group)
                sums[label] = np.zeros((3, powers.shape[1] + 1))
                sums[label][0], sums[label][1:, 1:] = len(group), powers
                if group.weights is not None:
                    sums[label][1:, :1] = _power_sums(group.weights[:, None])
        return Block(groups, Digest(sums, levels))

    def _tallies(
        self, columns: Mapping[int, Factorized], rows: Rows, kept: BoolArray | None
    ) -> dict[int, Levels]:
        """The levels of the rows that the fit will use. An encoded table needs none."""
        if self.encoder.encoding or not columns:
            return {}
        if self.missing == "skip":
            complete = np.asarray(~np.isnan(rows.values).any(axis=1))
            kept = complete if kept is None else complete & kept
        weights = None if kept is None else rows.explicit_weights() * kept
        return {feature: column.tally(weights) for feature, column in columns.items()}

    def _checked(self, rows: Rows) -> tuple[Rows, FloatArray]:
        """The rows under the policy for missing values, and their columns' Σx and Σx²."""
        powers = _power_sums(rows.values)
        if _all_ordinary(powers) or (missing := self._find_missing(rows.values)) is None:
            return rows, powers
        if self.missing == "skip":
            complete = rows[~missing.any(axis=1)]
            return complete, _power_sums(complete.values)
        values = _with_quiet_nans(rows.values, missing)
        return Rows(values, rows.weights, True), _power_sums(np.where(missing, 0.0, values))

    def _find_missing(self, values: FloatArray) -> BoolArray | None:
        """A mask of the missing values, or None if there are none. Bad values are refused."""
        if (huge := (abs(values) >= np.float64(LARGEST)).any(axis=0)).any():
            raise InputError(
                f"Column {self.schema.features[huge.argmax()]!r} holds infinity or a value beyond "
                f"±{LARGEST:g}. Drop those rows, or replace the values with NaN and set `missing`."
            )
        missing = np.isnan(values)
        if not missing.any():
            return None
        if self.missing == "raise":
            if (empty := missing.all(axis=0)).any() and not empty.all() and len(missing) > 1:
                raise InputError(
                    f"Column {self.schema.features[empty.argmax()]!r} has only missing values "
                    f"(NaN) in {len(missing):,} rows. If it is empty, leave it out with "
                    '`columns=`. Otherwise pass missing="skip" or missing="marginalize".'
                )
            names = [self.schema.features[i] for i in np.flatnonzero(missing.any(axis=0))]
            raise InputError(
                f"{each_column(names)} has missing values (NaN). Pass "
                'missing="skip" to leave such rows out, or missing="marginalize" to use the values '
                "that they have."
            )
        return missing

    def _classes(self, labels: pd.Series) -> tuple[np.ndarray, list[Any]]:
        if isinstance(labels.dtype, np.dtype) and not labels.dtype.isnative:  # as from netCDF
            labels = labels.astype(labels.dtype.newbyteorder("="))
        codes, classes = pd.factorize(labels)
        if self.missing == "raise" and not self.keeps_unlabelled and (codes < 0).any():
            raise InputError(
                "y has missing labels (NaN). Pass semi_supervised=True to learn from those rows "
                'too, or missing="skip" to leave them out of the fit.'
            )
        found = [each.item() if isinstance(each, np.generic) else each for each in classes.tolist()]
        if not isinstance(labels.dtype, pd.CategoricalDtype):
            for label in found:
                if isinstance(label, float) and not label.is_integer():
                    raise InputError(
                        f"Unknown label type: continuous. y holds {label}, but a classifier needs "
                        "classes: cut the values into bins."
                    )
        if self.keeps_unlabelled and (codes < 0).any():
            return np.where(codes < 0, len(found), codes), [*found, None]
        return codes, found


@dataclass(frozen=True)
class Column:
    """Labels or weights that are a column of X."""

    name: Hashable


def aligned(block: Any, given: Any, name: str) -> pd.Series:
    if isinstance(given, Column):
        return block[given.name]
    if len(given) != len(block):
        detail = f"a partition has {len(block)} rows and {len(given)} values"
        raise InputError(NOT_ALIGNED.format(name=name, detail=detail))
    if np.ma.isMaskedArray(given):
        values = pd.Series(given.data, copy=False)
        return with_missing(values, np.ma.getmaskarray(given))
    if not isinstance(given, pd.Series):
        return pd.Series(given, copy=False)
    if isinstance(block, pd.DataFrame) and not block.index.equals(given.index):
        raise InputError(NOT_ALIGNED.format(name=name, detail="their indexes differ"))
    return given


def checked_weights(column: pd.Series) -> FloatArray:
    weights = numbers("sample_weight", column)
    if (huge := np.isfinite(weights) & (weights >= LARGEST)).any():
        raise InputError(
            f"sample_weight holds {weights[huge][0]:g}, but weights must be below the limit of "
            f"{LARGEST:g}, or their sums would overflow. Divide them all by the same number."
        )
    if (wrong := ~((weights >= 0) & (weights < LARGEST))).any():
        raise InputError(
            "sample_weight must be finite and not negative, and none may be missing or masked, but "
            f"it holds {weights[wrong][0]}. Give a row the weight 0 to leave it out."
        )
    return weights


def _split(rows: Rows, kept: BoolArray | None, codes: np.ndarray | None, n: int) -> list[Rows]:
    """The kept rows of each of n classes."""
    if kept is None or codes is None:
        return [rows if kept is None or kept.all() else rows[kept]]
    narrow = np.where(kept, codes, n).astype(np.min_scalar_type(n))  # sorts in linear time
    bounds = np.r_[0, np.cumsum(np.bincount(narrow, minlength=n))]
    ordered = rows[np.argsort(narrow, kind="stable")[: bounds[n]]]
    return [ordered[bounds[code] : bounds[code + 1]] for code in range(n)]


def _with_quiet_nans(values: FloatArray, missing: BoolArray) -> FloatArray:
    """R's NA is a signalling NaN, on which all of NumPy's arithmetic would warn."""
    values = values.copy(order="K")
    np.putmask(values, missing, np.nan)
    return values


def _within_limits(values: FloatArray) -> bool:
    """Whether no value is missing or huge."""
    return not values.size or (float(values.min()) > -LARGEST and float(values.max()) < LARGEST)


def _all_ordinary(powers: FloatArray) -> bool:
    """Whether the sums of squares rule out NaN and huge values, which saves looking for them."""
    return bool(powers[1].sum() < LARGEST**2)


def _power_sums(values: FloatArray) -> FloatArray:
    sums = np.zeros((2, values.shape[1]))
    with np.errstate(invalid="ignore", over="ignore"):  # The values are not yet checked.
        add_power_sums(values, sums)
    return sums
