"""A classifier made of mixtures. `_classification` does its work."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from daskgmm._classification.bayes_rule import Bayes, Hits, JoinedBayes, Rule
from daskgmm._classification.class_mixtures import ClassRows
from daskgmm._classification.ensemble import Ensemble, Stacked
from daskgmm._classification.few_labels import unlabelled_among, warn_of_minus_one, with_unlabelled
from daskgmm._classification.training import Plan, train
from daskgmm._em.spec import FitResult
from daskgmm._engine.input.blocks import Decoder
from daskgmm._engine.input.encoder import Encoder
from daskgmm._engine.input.schema import Schema
from daskgmm._engine.output import outputs
from daskgmm._engine.output.outputs import Classes, Output
from daskgmm._engine.warning import warn
from daskgmm._estimators.attributes import is_auto
from daskgmm._estimators.composite import Composite, check_members, stack_summaries
from daskgmm._estimators.constraints import AUTO, one_of
from daskgmm._estimators.joining import joined_densities
from daskgmm._estimators.members import Member, checked_summaries, warn_of_constants
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._estimators.mixture_base import MixtureEstimator
from daskgmm._estimators.sampling import Labels, Sampling, checked_given, name_of_labels
from daskgmm._estimators.saving import saved
from daskgmm._model.mixture import log
from daskgmm._summaries.queries import check_scored
from daskgmm._summaries.summary import DataSummary, pooled
from daskgmm._types import FLOAT, Data, FloatArray, checked


@saved
class GMMClassifier(ClassifierMixin, Composite):
    """A classifier made of Gaussian mixtures, with calibrated probabilities.

    By default it tries several kinds and sizes of mixture for each class on a sample, combines
    those that help by their held-out probabilities, and fits them to all rows in shared scans.

    Args:
        n_components: "auto" chooses and combines mixtures, unless `mixture` is given. A number, or
            a dict by class, fixes the model to one mixture a class. None is the template's, or 1.
        calibrate: Whether to correct the probabilities by cross-validation. False is plain Bayes'
            rule on `gmms_`, which is also used where there are too few rows to hold any out.
        priors: "empirical", "uniform", a dict by class, or a sequence in the order of `classes_`.
        semi_supervised: Whether rows without a label take part in EM. The label -1 then means
            none too, unless other labels are negative.
        covariance_type: If it is given, only mixtures of this type are used. "tied" shares one
            covariance among all classes. None is the template's, or "full".
        mixture: A template that fixes the model: a `GaussianMixture`, `BayesianGaussianMixture` or
            `GaussianMixtureSearch`, which is cloned for each class.
        random_state: Seeds the sample of a large table, and EM's starts. None is the template's.
        verbose: Whether to show progress, as in `GaussianMixture`.
        columns: The columns to use as features. None is all but the labels and the weights.
        categorical_features: The columns that hold categories, as in `GaussianMixture`.
        log_features: The columns to model on a log scale, as in `GaussianMixture`.
        missing: "raise", "skip" or "marginalize", for rows with missing values. Unless it is
            "raise" or `semi_supervised` is set, a row with a missing label is left out of the fit.
        cache_size: The memory for keeping blocks between passes, as in `GaussianMixture`.
        prefix: Starts the names of `transform`'s columns.

    Attributes:
        classes_: The sorted labels.
        priors_: Their probabilities before a row is seen.
        gmms_: A dict from class to its best single mixture, which `sample` and `summary` use.
        n_passes_: Scans over all rows.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Composite._parameter_constraints,
        "n_components": [*Composite._parameter_constraints["n_components"], AUTO],
        "calibrate": ["boolean"],
        "priors": [one_of("empirical", "uniform"), dict, "array-like"],
        "semi_supervised": ["boolean"],
    }
    _default_components = 1
    _label_name: Hashable = None
    _ensemble: Ensemble | None = None

    def __init__(
        self,
        n_components: int | dict[Any, int] | str | None = "auto",
        *,
        calibrate: bool = True,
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
        self.calibrate = calibrate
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
        """Fit the classes' models in shared scans, with no shuffle.

        Args:
            X: A Dask or pandas frame, or a Dask or NumPy array.
            y: The labels: values, or the name of a column of X.
            sample_weight: How often each row counts: values, or the name of a column of X.
        """
        if y is None:
            raise ValueError("GMMClassifier requires y to be passed, but the target y is None.")
        with self._surveyed(X, sample_weight, y) as (table, found, seed):
            classes = self._set_classes(self._labels_among(found), table.label_dtype)
            self._label_name = name_of_labels(y)
            self._check_keys(classes, "classes")
            members = self._members(classes)
            rows = ClassRows.of(table, [found[label] for label in classes])
            if len(classes) < len(found):
                by_class = dict(zip(classes, members, strict=True))
                rows = with_unlabelled(table, found, by_class, _of_all_classes(members), seed)
            self.priors_ = self._priors(classes, [each.weight for each in rows.summaries])
            titled = [replace(s, title=f"Class {s.selection.group!r}: ") for s in rows.summaries]
            rows = replace(rows, summaries=pooled(checked_summaries(rows.table, members, titled)))
            warn_of_constants(rows.summaries[0])
            members = list(map(_limited, members, rows.summaries))
            results, self._ensemble = train(rows, self._plan(members), seed)
            if self._chooses:
                members = list(map(_resized, members, results))
            self.gmms_ = {
                label: member.fitted(result, self._schema)
                for label, member, result in zip(classes, members, results, strict=True)
            }
        return self

    def predict(self, X: Data) -> Data:
        """Each row's likeliest class, in the labels' own type."""
        X, decoder = self._match_features(X)
        output = Output({"prediction": self._classes()}, self._rule().classes, len(self.gmms_))
        return outputs.predict(X, decoder, output, skipped=None)

    def predict_proba(self, X: Data) -> Data:
        """The probability of each class, for each row."""
        X, decoder = self._match_features(X)
        output = Output(self._columns("proba_"), self._rule().proba)
        return outputs.predict_matrix(X, decoder, output)

    def predict_log_proba(self, X: Data) -> Data:
        """The log of `predict_proba`, which stays finite where that underflows."""
        X, decoder = self._match_features(X)
        output = Output(self._columns("log_proba_"), self._rule().log_proba)
        return outputs.predict_matrix(X, decoder, output)

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """The accuracy, in one scan. Skipped and unlabelled rows do not count."""
        check_is_fitted(self)
        rule = self._rule()
        ignored = [c for c in (None, -1) if self.semi_supervised and c not in rule.labels]
        with self._open_for_scan(X, sample_weight, y) as table:
            right, weight = table.scan(Hits(rule, ignored))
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

    @property
    def _chooses(self) -> bool:
        return is_auto(self.n_components) and self.mixture is None

    def _given_components(self, key: Hashable) -> Any:
        return None if is_auto(self.n_components) else super()._given_components(key)

    def _plan(self, members: Sequence[Member]) -> Plan:
        first = members[0].estimator
        tied = (
            type(first) is GaussianMixture and first.covariance_type == "tied" and not first.noise
        )
        with_discriminants = self._chooses and self.calibrate and self.covariance_type is None
        return Plan(members, self._chooses, tied, self.calibrate, with_discriminants)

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

    def _rule(self) -> Rule:
        if joined := joined_densities(self.gmms_):
            bayes: Bayes = JoinedBayes(log(self.priors_), joined)
        else:
            bayes = Bayes(log(self.priors_), {c: Member(m).density for c, m in self.gmms_.items()})
        return bayes if self._ensemble is None else Stacked(bayes, self._ensemble)

    def _classes(self) -> Classes:
        return Classes(self.classes_, self._label_dtype)

    def _columns(self, prefix: str) -> dict[Hashable, Any]:
        return {f"{prefix}{label}": FLOAT for label in self.gmms_}

    def _output(self, schema: Schema) -> Output:
        columns = {f"{self.prefix}prediction": self._classes()}
        return Output(
            columns | self._columns(f"{self.prefix}proba_"), self._rule().classes_and_proba
        )

    def _export_fields(self) -> dict[str, Any]:
        own = {"label_dtype": self._label_dtype, "label_name": self._label_name}
        own["ensemble"] = self._ensemble and self._ensemble.to_fields()
        return super()._export_fields() | own

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        self._label_dtype, self._label_name = fields["label_dtype"], fields.get("label_name")
        checked(self.priors_, "priors_", self.classes_.shape)
        checked(self.priors_, "priors_", (len(self.gmms_),))
        check_members(self.gmms_.values(), self.n_features_in_)
        if "ensemble" in fields:
            self._ensemble = Ensemble.from_fields(fields["ensemble"], len(self.gmms_))


def _of_all_classes(members: Sequence[Member]) -> Member:
    """A plain mixture of the members' covariance type, with all their components."""
    k, kind = sum(member.most_components for member in members), members[0].grid[0][1]
    return Member(
        GaussianMixture(k, covariance_type=kind.covariance_type, n_factors=kind.n_factors)
    )


def _resized(member: Member, result: FitResult) -> Member:
    """With the number of components that was chosen."""
    k = result.mixture.k
    return (
        member if k == member.most_components else Member.of(member.estimator, {"n_components": k})
    )


def _limited(member: Member, summary: DataSummary) -> Member:
    """With no more components than a class has rows for."""
    rows = summary.counted_rows
    most = member.supported_by(summary)
    if member.fewest_components > most:
        warn(
            f"{summary.title}It has only {rows:.0f} row(s), or too few distinct ones, so it gets "
            f"{most} component(s). Give it a smaller n_components, in a dict by class."
        )
    return member.limited(most)
