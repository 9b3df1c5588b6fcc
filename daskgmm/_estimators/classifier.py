"""A classifier with one mixture for each class."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import (
    ClassifierMixin,
)
from sklearn.utils.validation import check_is_fitted

from daskgmm._em.tables import Fittable
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.schema import Schema
from daskgmm._engine.output import outputs
from daskgmm._engine.output.outputs import Classes, Output
from daskgmm._engine.warning import warn
from daskgmm._estimators.bayes_rule import Bayes, Hits
from daskgmm._estimators.composite import Composite, check_members, stack_summaries
from daskgmm._estimators.constraints import (
    one_of,
)
from daskgmm._estimators.few_labels import deal_out, unlabelled_among, warn_of_minus_one
from daskgmm._estimators.members import (
    Member,
    checked_summaries,
    fit_members,
    warn_of_constants,
)
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.sampling import Labels, Sampling, checked_given, name_of_labels
from daskgmm._estimators.saving import saved
from daskgmm._families.mixture import log
from daskgmm._summaries.queries import check_scored
from daskgmm._summaries.summary import DataSummary, pooled
from daskgmm._types import FLOAT, Data, FloatArray, checked


@saved
class GMMClassifier(ClassifierMixin, Composite):
    """One Gaussian mixture for each class, and Bayes' rule. All classes share the same scans.

    `columns`, `missing`, `cache_size`, `prefix` and `verbose` are as in `GaussianMixture`, and
    override the template's, as `categorical_features` and `log_features` do if given. A row with a
    missing label is an error, or left out of the fit if `missing` is not "raise", unless
    `semi_supervised` is set.

    Args:
        n_components: For each class, or a dict by class. None is the template's, or 1.
        priors: "empirical", "uniform", a dict by class, or a sequence in the order of `classes_`.
        semi_supervised: Whether rows without a label take part in EM. The label -1 then means
            none too, unless other labels are negative.
        covariance_type: None is the template's, or "full".
        mixture: A template: a `GaussianMixture`, `BayesianGaussianMixture` or
            `GaussianMixtureSearch`, which is cloned for each class.
        random_state: None is the template's.

    Attributes:
        classes_: The sorted labels.
        priors_: Their probabilities before a row is seen.
        gmms_: A dict from class to fitted mixture.
        n_passes_: Scans over all rows.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Composite._parameter_constraints,
        "priors": [one_of("empirical", "uniform"), dict, "array-like"],
        "semi_supervised": ["boolean"],
    }
    _default_components = 1
    _label_name: Hashable = None

    def __init__(
        self,
        n_components: int | dict[Any, int] | None = None,
        *,
        priors: Any = "empirical",
        semi_supervised: bool = False,
        covariance_type: str | None = None,
        mixture: MixtureEstimator | None = None,
        random_state: Any = None,
        verbose: int | str = "auto",
        columns: Any = None,
        categorical_features: Any = "auto",
        log_features: Any = None,
        missing: str = "raise",
        cache_size: int | str = "auto",
        prefix: str = "",
    ) -> None:
        self.n_components = n_components
        self.priors = priors
        self.semi_supervised = semi_supervised
        self.covariance_type = covariance_type
        self.mixture = mixture
        self.random_state = random_state
        self.verbose = verbose
        self.columns = columns
        self.categorical_features = categorical_features
        self.log_features = log_features
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit each class's mixture, with no shuffle.

        Args:
            X: A Dask or pandas frame, or a Dask or NumPy array.
            y: The labels: values, or the name of a column of X.
            sample_weight: How often each row counts: values, or the name of a column of X.
        """
        if y is None:
            raise ValueError("GMMClassifier requires y to be passed, but the target y is None.")
        with self._surveyed(X, sample_weight, y) as (given, found, seed):
            classes = self._set_classes(self._labels_among(found), given.label_dtype)
            self._label_name = name_of_labels(y)
            self._check_keys(classes, "classes")
            members = [self._member(label) for label in classes]
            table: Fittable = given
            if len(classes) < len(found):
                by_class = dict(zip(classes, members, strict=True))
                table, found = deal_out(given, found, by_class, seed, self._sample_rows())
            self.priors_ = self._priors(classes, [found[label].weight for label in classes])
            summaries = [replace(found[label], title=f"Class {label!r}: ") for label in classes]
            summaries = pooled(checked_summaries(table, members, summaries))
            warn_of_constants(summaries[0])
            members = list(map(_limited, members, summaries))
            results = fit_members(table, members, summaries, seed)
            self.gmms_ = {
                label: member.fitted(result, self._schema)
                for label, member, result in zip(classes, members, results, strict=True)
            }
        return self

    def predict(self, X: Data) -> Data:
        """Each row's likeliest class, in the labels' own type."""
        X, decoder = self._match_features(X)
        output = Output({"prediction": self._classes()}, self._bayes().classes, len(self.gmms_))
        return outputs.predict(X, decoder, output, skipped=None)

    def predict_proba(self, X: Data) -> Data:
        """The probability of each class, for each row."""
        X, decoder = self._match_features(X)
        output = Output(self._columns("proba_"), self._bayes().proba)
        return outputs.predict_matrix(X, decoder, output)

    def predict_log_proba(self, X: Data) -> Data:
        """The log of `predict_proba`, which stays finite where that underflows."""
        X, decoder = self._match_features(X)
        output = Output(self._columns("log_proba_"), self._bayes().log_proba)
        return outputs.predict_matrix(X, decoder, output)

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """The accuracy, in one scan. Skipped and unlabelled rows do not count."""
        check_is_fitted(self)
        bayes = self._bayes()
        ignored = [c for c in (None, -1) if self.semi_supervised and c not in bayes.densities]
        with self._open_for_scan(X, sample_weight, y) as table:
            right, weight = table.scan(Hits(bayes, ignored))
        check_scored(weight)
        return float(right / weight)

    def sample(
        self,
        n_samples: int = 1,
        chunks: Any = None,
        *,
        given: Any = None,
        as_frame: bool = False,
        random_state: Any = None,
    ) -> tuple[Data, Data]:
        """Draw rows and their classes, by `priors_`. Arguments are as in `GaussianMixture.sample`.

        `given` may also choose a class, under the name that the labels had or under "class".
        """
        check_is_fitted(self)
        mixtures = [Member(gmm).mixture for gmm in self.gmms_.values()]
        sampling = Sampling.of_classes(
            mixtures,
            self.priors_,
            Labels(self._label_name, self._classes()),
            self._schema,
            self._encoding,
            checked_given(given),
            self._call_seed(random_state),
            as_frame,
        )
        return sampling(n_samples, chunks, as_frame)

    def summary(self) -> pd.DataFrame:
        """One row a component: its `class`, then its mixture's summary."""
        check_is_fitted(self)
        return stack_summaries({label: m.summary() for label, m in self.gmms_.items()}, "class")

    def _decoder(self, schema: Schema, encoder: Encoder) -> Decoder:
        return replace(super()._decoder(schema, encoder), keeps_unlabelled=self.semi_supervised)

    def _labels_among(self, found: dict[Hashable, DataSummary]) -> list[Any]:
        if not self.semi_supervised:
            warn_of_minus_one(found)
            return list(found)
        unlabelled = unlabelled_among(found)
        if len(unlabelled) == len(found):
            raise ValueError(
                "No row has a label: y holds only missing values or -1, or the labelled rows were "
                "skipped or have weight 0. Label some rows of each class, or cluster them with "
                "GaussianMixture."
            )
        return [label for label in found if label not in unlabelled]

    def _set_classes(self, labels: list[Any], dtype: Any) -> list[Any]:
        try:
            labels = sorted(labels)
        except TypeError:
            kinds = sorted({type(label).__name__ for label in labels})
            raise TypeError(f"y mixes labels of the types {kinds}: convert them to one.") from None
        self.classes_: np.ndarray = pd.Series(labels).to_numpy()
        if isinstance(dtype, pd.CategoricalDtype):
            known = dtype.categories is not None
            dtype = dtype if known else pd.CategoricalDtype(labels, dtype.ordered)
        elif isinstance(dtype, np.dtype) and dtype.kind in "iuf":
            self.classes_ = self.classes_.astype(dtype)
        self._label_dtype = dtype
        return labels

    def _priors(self, classes: Sequence[Hashable], weights: Sequence[float]) -> FloatArray:
        given = self.priors
        if isinstance(given, str):
            shares = np.array(weights if given == "empirical" else [1] * len(classes), float)
            return shares / shares.sum()
        if isinstance(given, Mapping | pd.Series):
            if set(given.keys()) != set(classes):
                raise ValueError(
                    f"priors should have a value for each class: {list(classes)[:20]}."
                )
            given = [given[label] for label in classes]
        priors = checked(given, "priors", (len(classes),))
        if priors.min() < 0 or abs(priors.sum() - 1) > 1e-6:
            raise ValueError("priors should not be negative, and should sum to 1.")
        return priors.copy()

    def _bayes(self) -> Bayes:
        return Bayes(log(self.priors_), {c: Member(gmm).density for c, gmm in self.gmms_.items()})

    def _classes(self) -> Classes:
        return Classes(self.classes_, self._label_dtype)

    def _columns(self, prefix: str) -> dict[Hashable, Any]:
        return {f"{prefix}{label}": FLOAT for label in self.gmms_}

    def _output(self, schema: Schema) -> Output:
        columns = {f"{self.prefix}prediction": self._classes()}
        return Output(columns | self._columns(f"{self.prefix}proba_"), self._bayes().everything)

    def _export_fields(self) -> dict[str, Any]:
        own = {"label_dtype": self._label_dtype, "label_name": self._label_name}
        return super()._export_fields() | own

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        self._label_dtype, self._label_name = fields["label_dtype"], fields.get("label_name")
        checked(self.priors_, "priors_", self.classes_.shape)
        checked(self.priors_, "priors_", (len(self.gmms_),))
        check_members(self.gmms_.values(), self.n_features_in_)


def _limited(member: Member, summary: DataSummary) -> Member:
    """With no more components than a class has rows for."""
    rows = summary.counted_rows
    most = member.supported_by(summary)
    if member.fewest_components > most:
        warn(
            f"{summary.title}it has only {rows:.0f} row(s), or too few distinct ones, so it gets "
            f"{most} component(s)."
        )
    return member.limited(most)
