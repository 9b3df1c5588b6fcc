"""Splits multimodal columns into near-normal ones."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from daskgmm._components.gaussian.covariance import DIAGONAL
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._em.fit import fit_many
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.kinds import is_frame
from daskgmm._engine.input.schema import Schema, as_table
from daskgmm._engine.output import outputs
from daskgmm._engine.output.outputs import Output
from daskgmm._engine.scan.table import Table
from daskgmm._engine.warning import warn
from daskgmm._estimators.attributes import is_auto
from daskgmm._estimators.composite import Composite, check_members
from daskgmm._estimators.constraints import (
    between,
    one_of,
)
from daskgmm._estimators.members import (
    Member,
    checked_summaries,
)
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.saving import saved
from daskgmm._model.density import Density
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._model.values import ModelParameters
from daskgmm._splitting.columns import (
    column_summaries,
    economized,
    is_flag,
    with_zeros,
    without_tiny_components,
)
from daskgmm._splitting.splits import (
    SPLITS,
    Split,
    find_cuts,
    find_single_values,
    join_columns,
    split_columns,
)
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FLOAT, NO_CLASS, Data, FloatArray, IntArray, checked

_ONE_COLUMN = Model((ModelType("diag").component(1),))
_NO_SINGLE_VALUES = np.empty((3, 0))
# An output that replaces no column would be returned alone. No column has this position.
_KEEP_ALL: dict[int, Sequence[Hashable]] = {-1: ()}


@saved
class GMMFeatureSplitter(Composite):
    """Fits a 1-D mixture to each column, in shared scans, and splits the column by component.

    `transform` puts each chosen column's split columns in its place, and leaves the others as
    they are. Components are numbered by ascending mean.

    Args:
        n_components: For each column, or a dict by column. None is the template's, or 2.
        output: "soft" gives `<col>_<j>_p`, the probability of component j, and `<col>_<j>_z`, the
            value standardised within it, times that probability. "hard" gives `<col>_component`
            and `<col>_z`. "masked" gives `<col>_<j>`: the value in its own component's column.
        threshold: A cut is where the upper neighbour's probability against the lower reaches this.
        covariance_type: None is the template's. "tied" gives all components one variance.
        mixture: A template: a `GaussianMixture`, `BayesianGaussianMixture` or
            `GaussianMixtureSearch`, which is cloned for each column.
        random_state: None is the template's.
        verbose: Whether to show progress, as in `GaussianMixture`.
        columns: The columns to split. None is all but the flags, which have at most two values.
        log_features: Columns to split on a log scale, or "auto". None is the template's. Their z
            is that of the logarithm. A 0 takes no part in the fit, and has z = -6 in component 0.
            Under "auto", so has a negative value in a new row.
        missing: What to do with missing values: "raise", "skip", which blanks all results of an
            incomplete row, or "marginalize", which treats each column by itself.
        cache_size: The memory for keeping rows between scans, as in `GaussianMixture`.

    Attributes:
        cut_points_: A dict from column to its ascending cuts, which hard and masked output follow.
            A value on a cut belongs to the upper component.
        gmms_: A dict from each column that is split to its fitted mixture.
        n_passes_: Scans over all rows.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **{
            name: rule
            for name, rule in Composite._parameter_constraints.items()
            if name not in ("prefix", "categorical_features")
        },
        "output": [one_of(*SPLITS)],
        "threshold": [between(0, 1, "neither")],
    }
    _default_components = 2
    prefix, categorical_features = "", None

    gmms_: dict[Hashable, MixtureEstimator]
    _single_values: dict[Hashable, FloatArray]

    def __init__(
        self,
        n_components: int | dict[Any, int] | None = None,
        *,
        output: str = "soft",
        threshold: float = 0.5,
        covariance_type: str | None = None,
        mixture: MixtureEstimator | None = None,
        random_state: Any = None,
        verbose: int | str = "auto",
        columns: Any = None,
        log_features: Any = None,
        missing: str = "raise",
        cache_size: int | str = "auto",
    ) -> None:
        self.n_components = n_components
        self.output = output
        self.threshold = threshold
        self.covariance_type = covariance_type
        self.mixture = mixture
        self.random_state = random_state
        self.verbose = verbose
        self.columns = columns
        self.log_features = log_features
        self.missing = missing
        self.cache_size = cache_size

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Fit each column's mixture, and find its cuts. Arguments are as in `GaussianMixture`."""
        with self._surveyed(X, sample_weight, unused=y) as (table, found, seed):
            schema = self._schema
            self._check_keys(schema.features, "columns")
            whole = found[NO_CLASS]
            features = [
                i
                for i, name in enumerate(schema.features)
                if self._is_named(name) or not is_flag(whole, i)
            ]
            self.gmms_, self._single_values = {}, {}
            if features:
                self._fit_columns(table, column_summaries(table, whole, features, seed), seed)
            self._find_cuts()
        return self

    def set_threshold(self, threshold: float) -> Self:
        """Move the cuts, without fitting again."""
        check_is_fitted(self)
        with self._all_or_nothing(threshold=threshold):
            self._find_cuts()
        return self

    def transform(self, X: Data, append: bool = False) -> Data:
        """Return X with each chosen column split, lazily for Dask input.

        Args:
            X: The rows. The fitted frame's columns come out in their fitted order.
            append: Whether to keep the chosen columns too, and X's own order.
        """
        check_is_fitted(self)
        X, fitted = as_table(X), list(self._schema.columns)
        if is_frame(X) and self._schema.named and not append and list(X.columns) != fitted:
            # A pipeline's next step may go by position.
            known = [name for name in fitted if name in X.columns]
            order = iter(known)
            if len(set(X.columns)) == len(X.columns) and len(set(known)) == len(known):
                X = X[[next(order) if name in known else name for name in X.columns]]
        return super().transform(X, append)

    def inverse_transform(self, X: Data) -> Data:
        """Put the original columns in the place of the split ones, lazily for Dask input."""
        check_is_fitted(self)
        X, own = as_table(X), self._schema
        splits = self._splits()
        forward = self._output_of(splits, own)
        names = outputs.column_names(own, forward, append=False)
        layout = Schema(tuple(names), tuple(map(names.index, forward.columns)), own.named)
        schema = layout.match(X, "inverse_transform")
        Decoder(schema, "marginalize").check_types(X)
        places = iter(schema.positions)
        replaces: dict[int, Sequence[Hashable]] = {}
        positions = [own.positions[i] for i in splits]
        labels = list(map(own.label, positions))
        for position in positions:
            first, *rest = (next(places) for _ in forward.replaces[position])
            replaces |= {first: [own.label(position)], **dict.fromkeys(rest, ())}
        if is_frame(X):  # after append=True, the original columns are still there
            replaces |= {i: () for i, name in enumerate(schema.columns) if name in labels}
        join = partial(join_columns, list(splits.values()))
        output = Output(dict.fromkeys(labels, FLOAT), join, replaces=replaces or _KEEP_ALL)
        return outputs.transform(X, Decoder(schema, "marginalize"), output, append=False)

    def summary(self) -> pd.DataFrame:
        """One row a component: its `column`, `component`, `weight`, `rows`, `mean` and `sd`."""
        check_is_fitted(self)
        lines = []
        for split in self._splits().values():
            gmm = self.gmms_[split.name]
            weights = Member(gmm).mixture.shares[_components(gmm, Member(gmm).density)]
            parts = zip(weights, weights * gmm._weight_seen(), *split.moments(), strict=True)
            lines += [(split.name, j, *part) for j, part in enumerate(parts)]
        return pd.DataFrame(lines, columns=["column", "component", "weight", "rows", "mean", "sd"])

    def _check_width(self, d: int) -> None:
        super()._check_width(1)
        if any(kind.noise for _, kind in self._member().grid):
            raise ValueError(
                "GMMFeatureSplitter cannot take a mixture with noise, which lies between no two "
                "cuts. Use noise=False."
            )

    def _declarations(self) -> tuple[Any, Any]:
        return None, super()._declarations()[1]

    def _decoder(self, schema: Schema, encoder: Encoder) -> Decoder:
        """Cuts and masked values are in the user's units, so rows stay as they are."""
        return super()._decoder(schema, Encoder())

    def _is_named(self, name: Hashable) -> bool:
        """Whether a parameter asks for this column to be split."""
        sized = isinstance(self.n_components, dict) and name in self.n_components
        return self.columns is not None or sized or name in self.log_features_

    def _fit_columns(self, table: Table, summaries: Sequence[DataSummary], seed: int) -> None:
        names, logs = [summary.names[0] for summary in summaries], self.log_features_
        members = self._members(names)
        for name, member in zip(names, members, strict=True):
            own = {"columns": [name], "log_features": [name] if name in logs else None}
            member.estimator._assign(own)
        summaries = checked_summaries(table, members, summaries)
        members = list(map(_limited, members, summaries))
        specs = [economized(m.spec(s, seed)) for m, s in zip(members, summaries, strict=True)]
        results = without_tiny_components(table, fit_many(table, specs))
        for name, asked, result in zip(names, members, results, strict=True):
            asked.warn_of(result)
            member = asked if result.scores else asked.limited(result.mixture.k)
            feature = result.summary.selection.column
            assert feature is not None
            whole = with_zeros(result, self._encoding.only(feature))
            self.gmms_[name] = gmm = member.fitted(whole, self._schema.only([feature]))
            self._single_values[name] = find_single_values(_ascending(gmm), result.summary.drawn)

    def _find_cuts(self) -> None:
        self.cut_points_: dict[Hashable, FloatArray] = {}
        for name, member in self.gmms_.items():
            cuts, found = find_cuts(_ascending(member), self.threshold)
            self.cut_points_[name] = np.exp(cuts) if name in self.log_features_ else cuts
            if not found:
                warn(
                    f"Column {name!r} does not split: between two of its components' means, the "
                    f"upper one's probability never crosses {self.threshold}, so that cut is at a "
                    "mean. Use fewer components for it, or leave it out."
                )

    def _splits(self) -> dict[int, Split]:
        """By the index of the feature."""
        if self.output not in SPLITS:  # it may have been set since the fit
            self._validate_params()
        return {
            i: SPLITS[self.output](
                name,
                _ascending(self.gmms_[name]),
                self.cut_points_[name],
                name in self.log_features_,
                is_auto(self._declarations()[1]),
                self._single_values.get(name, _NO_SINGLE_VALUES),
            )
            for i, name in enumerate(self._schema.features)
            if name in self.gmms_
        }

    def _output(self, schema: Schema) -> Output:
        return self._output_of(self._splits(), schema)

    def _output_of(self, splits: Mapping[int, Split], schema: Schema) -> Output:
        replaces: dict[int, Sequence[Hashable]] = {}
        columns: dict[str, Any] = {}
        for feature, split in splits.items():
            position = schema.positions[feature]
            kinds = split.columns(missing=self.missing == "marginalize")
            own = {f"{schema.label(position)}_{suffix}": kind for suffix, kind in kinds.items()}
            if clashes := own.keys() & columns.keys():
                raise ValueError(f"Two columns both split into {sorted(clashes)}: rename one.")
            columns |= own
            replaces[position] = list(own)
        return Output(columns, partial(split_columns, splits), replaces=replaces or _KEEP_ALL)

    def _export_fields(self) -> dict[str, Any]:
        return super()._export_fields() | {"single_values": self._single_values}

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        check_members(self.gmms_.values(), 1)
        if list(self.gmms_) != [name for name in self._schema.features if name in self.gmms_]:
            raise ValueError("the mixtures are not those of the features")
        if self.gmms_.keys() != self.cut_points_.keys():
            raise ValueError("the mixtures are not those of the features with cuts")
        self._single_values = fields.get("single_values") or {}
        for name, gmm in self.gmms_.items():
            k, single = len(Member(gmm).occupied), self._single_values.get(name, _NO_SINGLE_VALUES)
            checked(self.cut_points_[name], "cut_points_", (k - 1,))
            components, _, sds = checked(single, "single_values", (3, np.size(single) // 3))
            if not np.isin(components, range(k)).all() or (sds <= 0).any():
                raise ValueError("single_values do not describe the components")


def _limited(member: Member, summary: DataSummary) -> Member:
    distinct = summary.count_distinct(member.most_components)
    if distinct < member.fewest_components:
        warn(f"{summary.title}it has only {distinct} value(s), so it gets as many components.")
    return member.limited(distinct)


def _components(gmm: MixtureEstimator, density: Density) -> IntArray:
    """By ascending mean, without those that a Bayesian fit has emptied."""
    occupied = Member(gmm).occupied
    return occupied[density.parameters.blocks[0].means[occupied, 0].argsort(kind="stable")]


def _ascending(gmm: MixtureEstimator) -> Density:
    density = Member(gmm).density
    own, kept = density.parameters.blocks[0], _components(gmm, density)
    parameters = GaussianParameters.of(DIAGONAL, own.means[kept], own.variances[kept])
    return Density(_ONE_COLUMN, density.offsets[kept], ModelParameters((parameters,)))
