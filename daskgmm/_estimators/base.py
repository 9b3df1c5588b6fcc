"""What every estimator shares: the common parameters, safe fits and matching columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import lru_cache
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import (
    BaseEstimator,
    TransformerMixin,
)
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from daskgmm._encoding.encoding import Encoding
from daskgmm._engine.input.blocks import Column, Decoder
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.kinds import is_frame
from daskgmm._engine.input.schema import Schema, as_table
from daskgmm._engine.input.source import beside
from daskgmm._engine.output import outputs
from daskgmm._engine.output.lazy import as_frame
from daskgmm._engine.scan.progress import Progress
from daskgmm._engine.scan.table import Table, cache_bytes, open_table
from daskgmm._estimators import saving
from daskgmm._estimators.constraints import (
    AUTO,
    NOT_NEGATIVE,
    check_parameters,
    one_of,
)
from daskgmm._estimators.features import Declared, fitted_dtypes
from daskgmm._model.registry import ModelType
from daskgmm._summaries.columns import Columns
from daskgmm._summaries.decimal_grids import find_flags, find_grids
from daskgmm._summaries.encodings import check_fittable, encoded_census
from daskgmm._summaries.ranges import find_ranges
from daskgmm._summaries.summary import DataSummary, check_census, summarize, take_census
from daskgmm._summaries.survey import SAMPLE_ROWS
from daskgmm._types import Data, checked

MISSING = {"raise", "skip", "marginalize"}
COMMON = ("columns", "missing", "cache_size", "prefix", "verbose")
_COLUMNS = ["array-like", Collection, str, Integral, None]


class Estimator(TransformerMixin, BaseEstimator, ABC, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A scikit-learn estimator for NumPy, pandas and Dask input."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "columns": _COLUMNS,
        "categorical_features": _COLUMNS,
        "log_features": _COLUMNS,
        "missing": [one_of(*MISSING)],
        "cache_size": [str, NOT_NEGATIVE],
        "prefix": [str],
        "random_state": ["random_state"],
        "verbose": ["verbose", AUTO],
    }

    columns: Any
    categorical_features: Any
    log_features: Any
    missing: str
    cache_size: int | str
    prefix: str
    random_state: Any
    verbose: int | str
    n_passes_: int
    _fitted_schema: Schema | None = None
    _fitted_encoding: Encoding | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        # scikit-learn's wrapper for `set_output` would load Dask results into memory.
        super().__init_subclass__(auto_wrap_output_keys=None, **options)

    def transform(self, X: Data, append: bool = False) -> Data:
        """Return the result columns, lazily for Dask input.

        Args:
            X: The rows. A frame's columns are matched by name.
            append: Whether to return X's own columns too, with the results added.

        Returns:
            A table of X's kind, with X's index and partitions.
        """
        X, decoder = self._match_features(X)
        output = self._output(decoder.schema)
        result = outputs.transform(X, decoder, output, append)
        container = self._transform_output or get_config()["transform_output"]
        if container == "default":
            return result
        return as_frame(result, outputs.column_names(decoder.schema, output, append), container)

    def fit_transform(self, X: Data, y: Data = None, append: bool = False, **fitting: Any) -> Data:
        """Fit, then `transform` the same rows."""
        return self.fit(X, y, **fitting).transform(X, append)

    def set_output(self, *, transform: str | None = None) -> Self:
        """With "pandas", make `transform` return frames for arrays too. Dask input stays lazy."""
        if transform not in (None, "default", "pandas", "polars"):
            raise ValueError(f'transform must be "default", "pandas" or "polars": {transform!r}')
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}
        return self

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of `transform`'s columns."""
        check_is_fitted(self)
        schema = self._schema
        if input_features is not None:
            given = list(input_features)
            if len(given) not in (len(schema.columns), len(schema.positions)):
                raise ValueError(
                    "input_features should have length equal to number of features "
                    f"({self.n_features_in_}), got {len(given)}"
                )
            if schema.named and given not in (list(schema.columns), schema.features):
                raise ValueError("input_features is not equal to feature_names_in_")
            schema = schema.renamed(given)
        return np.fromiter(outputs.column_names(schema, self._output(schema), False), object)

    def save(self, path: Any, storage_options: dict[str, Any] | None = None) -> None:
        """Write the fitted model to one file, which `daskgmm.load` opens.

        Args:
            path: A local path or an fsspec URL.
            storage_options: Passed to fsspec, as in Dask's readers.
        """
        check_is_fitted(self)
        saving.save(self, path, storage_options or {})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "raise"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted_schema is not None

    @abstractmethod
    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self: ...

    @abstractmethod
    def _output(self, schema: Schema) -> outputs.Output:
        """What `transform` computes for data with these columns."""

    @abstractmethod
    def _check_width(self, d: int) -> None:
        """Refuse, before any scan, what cannot be fitted to d features."""

    @abstractmethod
    def _grid(self) -> list[tuple[int, ModelType]]:
        """The sizes and the types of model that a fit tries."""

    def _export_fields(self) -> dict[str, Any]:
        """The saved fields that are no public attribute as it stands. `format.py` declares them."""
        return vars(self._schema) | {"levels": self._encoding.to_fields()}

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        """The inverse, once the public attributes are set. It checks that they fit together."""
        dtypes, grids, flags = map(fields.get, ("dtypes", "grids", "flags"))
        positions, d = fields["positions"], len(fields["positions"])
        schema = Schema(fields["columns"], positions, fields["named"], dtypes, grids, flags)
        encoding = Encoding.from_fields(fields.get("levels"), tuple(schema.features))
        if dtypes is not None and (
            len(dtypes) != d or any(dtypes[i].kind not in "biuf" for i in encoding.numeric)
        ):
            raise ValueError("dtypes do not describe the features")
        if grids is not None:
            checked(grids, "grids", (3, d))
        if flags is not None:
            checked(flags, "flags", (3, encoding.n_numeric))
        if (ranges := fields.get("ranges")) is not None:
            schema = replace(schema, ranges=checked(ranges, "ranges", (4, d)))
        self._set_schema(schema)
        self._set_encoding(encoding)

    @property
    def _schema(self) -> Schema:
        if self._fitted_schema is None:
            check_is_fitted(self)
        assert self._fitted_schema is not None
        return self._fitted_schema

    @property
    def _encoding(self) -> Encoding:
        return self._fitted_encoding or Encoding(tuple(self._schema.features))

    @property
    def _transform_output(self) -> str | None:
        # scikit-learn's `clone` copies an attribute of this name.
        return getattr(self, "_sklearn_output_config", {}).get("transform")

    @contextmanager
    def _all_or_nothing(self, **parameters: Any) -> Iterator[None]:
        """Set and check parameters. If the block fails, the estimator is as it was before."""
        before = dict(vars(self))
        try:
            self._assign(parameters)
            self._validate_params()
            cache_bytes(self.cache_size)
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _validate_params(self) -> None:
        check_parameters(self)

    def _assign(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(self, name, value)

    def _seed(self) -> int:
        return draw_seed(self.random_state)

    def _call_seed(self, random_state: Any) -> int:
        """For one call, which has its own `random_state` or else the estimator's."""
        return self._seed() if random_state is None else draw_seed(random_state)

    @contextmanager
    def _surveyed(
        self, X: Data, sample_weight: Data, labels: Data = None, unused: Data = None
    ) -> Iterator[tuple[Table, dict[Hashable, DataSummary], int]]:
        """How every fit begins: the open table, each class's summary, and the fit's seed."""
        with self._all_or_nothing():
            X = as_table(X)
            declared, opening = self._open_for_fit(X, sample_weight, labels, unused)
            with opening as table:
                seed = self._seed()
                yield table, self._survey(X, table, declared, seed), seed
                self.n_passes_ = table.n_passes

    def _open_for_fit(
        self, X: Data, sample_weight: Data, labels: Data, unused: Data
    ) -> tuple[Declared, AbstractContextManager[Table]]:
        """Choose the features of X, and open it. A column that `unused` names is no feature."""
        weights, labels = beside(X, sample_weight, "sample_weight"), beside(X, labels, "y")
        reserved = [each.name for each in (weights, labels) if isinstance(each, Column)]
        if is_frame(X) and np.isscalar(unused):
            reserved.append(beside(X, unused, "y").name)
        schema = Schema.of(X, self.columns, reserved)
        if self._continues():
            chosen, schema = schema, self._schema.find(X, type(self).__name__)
            if self.columns is not None and set(chosen.positions) != set(schema.positions):
                raise ValueError(
                    f"A warm start keeps the fitted features, {schema.features}. Set "
                    "warm_start=False to fit other `columns`."
                )
        declared = Declared.of(X, schema, *self._declarations())
        if self._continues():
            declared = declared.continuing(self._encoding)
        decoder = self._decoder(schema, declared.encoder)
        decoder.check_types(X)
        self._check_width(len(schema.positions) - len(declared.categorical))
        self._set_schema(schema)
        progress = Progress(self.verbose, getattr(self, "verbose_interval", 10))
        return declared, open_table(X, decoder, weights, labels, self.cache_size, progress)

    def _survey(
        self, X: Data, table: Table, declared: Declared, seed: int
    ) -> dict[Hashable, DataSummary]:
        """The first scan. From then on, the table has the model's columns."""
        census = take_census(table, seed, self._sample_rows())
        check_census(census, table.encoding.names)
        self._adopt_encoding(declared.encoding(table, census))
        check_fittable(encoding := self._encoding)
        table.encode(encoding)
        found = summarize(table, {c: encoded_census(own, encoding) for c, own in census.items()})
        dtypes = fitted_dtypes(self._schema.dtypes_in(X), encoding)
        samples = [each.drawn.values for each in found.values()]
        grids = find_grids(samples, dtypes, encoding)
        columns = Columns.join([each.columns for each in found.values()])
        flags = find_flags(samples, columns, grids, encoding)
        ranges = find_ranges(samples, columns, encoding)
        self._set_schema(
            replace(self._schema, dtypes=dtypes, grids=grids, ranges=ranges, flags=flags)
        )
        return found

    def _declarations(self) -> tuple[Any, Any]:
        """The `categorical_features` and `log_features` that hold."""
        return self.categorical_features, self.log_features

    def _adopt_encoding(self, encoding: Encoding) -> None:
        """At the start of a fit."""
        self._set_encoding(encoding)

    def _decoder(self, schema: Schema, encoder: Encoder) -> Decoder:
        return Decoder(schema, self.missing, encoder=encoder)

    def _continues(self) -> bool:
        """Whether a fit goes on from the fitted model, and so keeps its features."""
        return False

    def _sample_rows(self) -> int:
        """The most rows of each class that the survey keeps."""
        return SAMPLE_ROWS

    def _set_schema(self, schema: Schema) -> None:
        self._fitted_schema = schema
        self.n_features_in_ = len(schema.positions)
        self.__dict__.pop("feature_names_in_", None)
        if schema.named and all(isinstance(name, str) for name in schema.features):
            self.feature_names_in_ = np.array(schema.features, object)

    def _set_encoding(self, encoding: Encoding) -> None:
        self._fitted_encoding, names = encoding, encoding.names
        self.categories_ = {names[i]: own.labels.copy() for i, own in encoding.categories.items()}
        self.log_features_ = [names[i] for i in encoding.log_scaled]

    def _match_features(self, X: Data, without: int | None = None) -> tuple[Data, Decoder]:
        """X, and how to find the fitted features in it: all, or all but the one at an index."""
        fitted = self._schema
        if self.missing not in MISSING:
            self._validate_params()
        X, owner = as_table(X), type(self).__name__
        schema = fitted.find(X, owner) if without is None else fitted.find_others(X, owner, without)
        # The user did not say that a column which "auto" logged is never negative.
        lenient = isinstance(logs := self._declarations()[1], str) and logs == "auto"
        encoder = Encoder.of(self._encoding, absent=without, takes_negatives=lenient)
        decoder = self._decoder(schema, encoder)
        decoder.check_types(X)
        return X, decoder

    def _open_for_scan(
        self, X: Data, sample_weight: Data, y: Data = None, encoded: bool = True
    ) -> AbstractContextManager[Table]:
        """Open X for a fitted model to scan."""
        X, decoder = self._match_features(X)
        if not encoded:
            decoder = replace(decoder, encoder=replace(decoder.encoder, encoding=None))
        return open_table(X, decoder, beside(X, sample_weight, "sample_weight"), beside(X, y, "y"))


def draw_seed(random_state: Any) -> int:
    return (_seed_of_a_number if type(random_state) is int else _seed_from)(random_state)


def _seed_from(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))


# Seeding NumPy's legacy generator takes as long as a step of a small fit.
_seed_of_a_number = lru_cache(_seed_from)
