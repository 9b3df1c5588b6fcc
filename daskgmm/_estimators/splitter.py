"""Splits multimodal columns into near-normal ones."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from daskgmm._components.gaussian.covariance import DIAGONAL
from daskgmm._components.gaussian.parameters import GaussianParameters
from daskgmm._em.spec import FitResult
from daskgmm._encoding.encoding import Encoding
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.kinds import is_frame
from daskgmm._engine.input.schema import Schema, as_table
from daskgmm._engine.output import outputs
from daskgmm._engine.output.outputs import Output
from daskgmm._engine.warning import warn
from daskgmm._estimators.composite import Composite, check_members, stack_summaries
from daskgmm._estimators.constraints import (
    between,
    one_of,
)
from daskgmm._estimators.members import (
    Member,
    checked_summaries,
    fit_members,
)
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.saving import saved
from daskgmm._estimators.splits import SPLITS, Split, find_cuts, join_columns, split_columns
from daskgmm._model.codec import with_numeric
from daskgmm._model.density import Density
from daskgmm._model.model import Model
from daskgmm._model.registry import ModelType
from daskgmm._model.values import ModelParameters
from daskgmm._summaries.summary import DataSummary
from daskgmm._types import FLOAT, NO_CLASS, Data, FloatArray, IntArray, checked


@saved
class GMMFeatureSplitter(Composite):
    """Fits a 1-D mixture to each column, in shared scans, and splits the column by component.

    `transform` puts each chosen column's split columns in its place, and leaves the others as
    they are. Components are numbered by ascending mean. `columns`, `missing`, `cache_size` and
    `verbose` are as in `GaussianMixture`: "skip" blanks all of an incomplete row's results, and
    "marginalize" treats each column by itself.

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
        log_features: Columns to split on a log scale, or "auto". None is the template's. Their z
            is that of the logarithm. A 0 takes no part in the fit, and has z = -6 in component 0.

    Attributes:
        cut_points_: A dict from column to its ascending cuts, which hard and masked output follow.
            A value on a cut belongs to the upper component.
        gmms_: A dict from column to fitted mixture.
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
            members = [
                self._member(
                    name,
                    columns=[name],
                    log_features=[name] if name in self.log_features_ else None,
                )
                for name in schema.features
            ]
            by_column = table.mapper(found[NO_CLASS].column, range(len(members)))  # each is sorted
            summaries = checked_summaries(table, members, list(by_column))
            members = list(map(_limited, members, summaries))
            results = [
                _with_zeros(result, self._encoding.only(i))
                for i, result in enumerate(fit_members(table, members, summaries, seed))
            ]
            self.gmms_ = {
                schema.columns[position]: member.fitted(
                    result, Schema(schema.columns, (position,), schema.named)
                )
                for position, member, result in zip(schema.positions, members, results, strict=True)
            }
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
        forward = self._output(own)
        names = outputs.column_names(own, forward, append=False)
        layout = Schema(tuple(names), tuple(map(names.index, forward.columns)), own.named)
        schema = layout.match(X, "inverse_transform")
        Decoder(schema, "marginalize").check_types(X)
        places = iter(schema.positions)
        replaces: dict[int, Sequence[Hashable]] = {}
        for position in own.positions:
            first, *rest = (next(places) for _ in forward.replaces[position])
            replaces |= {first: [own.label(position)], **dict.fromkeys(rest, ())}
        if is_frame(X):  # after append=True, the original columns are still there
            replaces |= {i: () for i, name in enumerate(schema.columns) if name in own.labels()}
        join = partial(join_columns, self._splits())
        output = Output(dict.fromkeys(own.labels(), FLOAT), join, replaces=replaces)
        return outputs.transform(X, Decoder(schema, "marginalize"), output, append=False)

    def summary(self) -> pd.DataFrame:
        """One row a component: its `column`, `component`, `weight`, `rows`, `mean` and `sd`."""
        check_is_fitted(self)
        tables = {
            name: member.summary()[["weight", "rows"]]
            .iloc[_components(member)]
            .assign(**dict(zip(("mean", "sd"), split.moments(), strict=True)))
            .reset_index(drop=True)
            .rename_axis("component")
            for (name, member), split in zip(self.gmms_.items(), self._splits(), strict=True)
        }
        return stack_summaries(tables, "column")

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

    def _splits(self) -> list[Split]:
        if self.output not in SPLITS:  # it may have been set since the fit
            self._validate_params()
        kind = SPLITS[self.output]
        return [
            kind(name, _ascending(m), self.cut_points_[name], name in self.log_features_)
            for name, m in self.gmms_.items()
        ]

    def _output(self, schema: Schema) -> Output:
        splits, replaces = self._splits(), {}
        columns: dict[str, Any] = {}
        for split, position in zip(splits, schema.positions, strict=True):
            kinds = split.columns(holes=self.missing == "marginalize")
            own = {f"{schema.label(position)}_{suffix}": kind for suffix, kind in kinds.items()}
            if clashes := own.keys() & columns.keys():
                raise ValueError(f"Two columns both split into {sorted(clashes)}: rename one.")
            columns |= own
            replaces[position] = list(own)
        return Output(columns, partial(split_columns, splits), replaces=replaces)

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        check_members(self.gmms_.values(), 1)
        if list(self.gmms_) != self._schema.features:
            raise ValueError("the mixtures are not those of the features")
        for name, gmm in self.gmms_.items():
            checked(self.cut_points_[name], "cut_points_", (len(_components(gmm)) - 1,))


def _limited(member: Member, summary: DataSummary) -> Member:
    distinct = summary.count_distinct(member.most_components)
    if distinct < member.fewest_components:
        warn(f"{summary.title}it has only {distinct} value(s), so as many components.")
    return member.limited(distinct)


def _with_zeros(result: FitResult, encoding: Encoding) -> FitResult:
    """A fit to logarithms as one of the column. Alone, that gives no component more zeros."""
    if encoding.is_plain:
        return result
    fitted, weight = result.mixture, encoding.amounts[0].weight
    components = *fitted.model.components, ModelType("full").for_columns(encoding).components[-1]
    prior = replace(fitted.model.prior, smooths_levels=True)
    model = replace(result.m_step.model, components=components, encoding=encoding, prior=prior)
    return replace(
        result,
        summary=replace(result.summary, encoding=encoding, weight=weight),
        m_step=replace(result.m_step, model=model),
        mixture=with_numeric(model, fitted.sizes, fitted.numeric),
        statistics=None,
    )


def _components(gmm: MixtureEstimator) -> IntArray:
    """By ascending mean, without those that a Bayesian fit has emptied."""
    order = Member(gmm).mixture.ascending()
    return order[np.isin(order, Member(gmm).occupied)]


def _ascending(gmm: MixtureEstimator) -> Density:
    kept, density = _components(gmm), Member(gmm).density
    own, model = density.parameters.blocks[0], Model((ModelType("diag").component(1),))
    parameters = GaussianParameters.of(DIAGONAL, own.means[kept], own.variances[kept])
    return Density(model, density.offsets[kept], ModelParameters((parameters,)))
