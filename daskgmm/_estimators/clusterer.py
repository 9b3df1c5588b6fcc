"""Clusters of any shape, and how many there are."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import is_valid_linkage
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from daskgmm._clustering.choosing import MOST_CLUSTERS, find_clustering, refinement
from daskgmm._clustering.hierarchy import cut
from daskgmm._clustering.segments import Segments
from daskgmm._em.fit import fit_many
from daskgmm._em.spec import FitResult
from daskgmm._engine.input.kinds import is_chunked, is_grid
from daskgmm._engine.output import outputs
from daskgmm._estimators.attributes import is_auto
from daskgmm._estimators.base import COMMON
from daskgmm._estimators.constraints import AUTO, COUNT, between
from daskgmm._estimators.describing import summary_table
from daskgmm._estimators.members import Member, warn_of_constants, warn_of_empty_rows
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._estimators.saving import saved
from daskgmm._estimators.segmenting import SegmentingEstimator
from daskgmm._model.density import Density
from daskgmm._model.mixture import Mixture
from daskgmm._model.registry import ModelType
from daskgmm._summaries.summary import DataSummary, with_distinct_rows
from daskgmm._types import NO_CLASS, NOISE, Data, FloatArray, IntArray, Rows, checked

_COMPONENT = np.dtype(np.int16)  # It holds the number of any of a clusterer's components.


@saved
class GMMClusterer(ClusterMixin, SegmentingEstimator):
    """Finds clusters of any shape, and how many there are, in a few scans of any number of rows.

    It fits a mixture of many Gaussians, and joins them wherever no real valley in the density
    parts them. Where one Gaussian for each cluster describes the rows as well, it uses those.

    Args:
        n_clusters: The number of clusters, up to 400. "auto" takes the first of `cuts_`.
        min_cluster_size: The fewest rows in a cluster, or a share of all rows if it is below 1.
            Weights count as rows. A smaller group joins a neighbour, unless `n_clusters` asks for
            more clusters than there are large groups. "auto" is 8 rows, or 0.05% of a large table.
        noise: Whether to label scattered rows -1, instead of giving each its likeliest cluster.
        random_state: Makes the fit repeatable, on any scheduler.
        verbose: "auto" shows a progress bar after 2 s in a terminal or notebook, 0 never, and 1
            always.
        columns: The names or positions of the features. None is all columns.
        categorical_features: "auto" takes text and the columns of a categorical type, and
            "from_dtype" only the latter. Names, positions or a mask add others. None takes none.
        log_features: Non-negative columns to model on a log scale, with a probability of exactly
            0 in each component. "auto" takes those that are clearly right-skewed or often 0.
        missing: "raise", "skip" to leave incomplete rows out, or "marginalize" to use the values
            that they have.
        cache_size: Bytes (or text such as "2GB") of decoded blocks to keep between scans. "auto"
            is a quarter of the free memory, and 0 reads the data for every scan.
        prefix: Put before the names of `transform`'s columns.

    Attributes:
        n_clusters_: The number of clusters. They are numbered from the largest to the smallest.
        weights_: (n_clusters_,): each cluster's share of the rows. Noise has the rest.
        gmm_: The fitted `GaussianMixture` whose components the clusters are made of.
        component_clusters_: The cluster of each of its components.
        linkage_: The tree over those components, in SciPy's form. A height is the strength of the
            valley between the two groups that are joined there.
        cuts_: A pandas frame of the `n_clusters` that the rows support, with the `strength` of
            each. The best is first, and a close second means real doubt.
        labels_: After a fit in memory, each row's cluster. It is never saved.
        categories_: A dict from each categorical feature to its sorted levels.
        log_features_: The list of features on a log scale.
        n_passes_: Scans over all rows, the first survey included.
        n_features_in_: The number of features.
        feature_names_in_: The features' names, if they are strings.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SegmentingEstimator._parameter_constraints,
        "n_clusters": [COUNT, AUTO],
        "min_cluster_size": [COUNT, between(0, 1, "neither"), AUTO],
        "noise": ["boolean"],
    }

    n_clusters_: int
    gmm_: GaussianMixture
    component_clusters_: IntArray
    linkage_: FloatArray
    cuts_: pd.DataFrame
    labels_: IntArray
    # The mixtures that can be cut, each with its linkage. A second one has more components.
    _trees: list[tuple[GaussianMixture, FloatArray]]
    # (n, trees): after a fit in memory, each row's likeliest component, which `labels_` follows.
    _row_components: np.ndarray | None = None

    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        min_cluster_size: int | float | str = "auto",
        noise: bool = False,
        random_state: Any = None,
        verbose: int | str = "auto",
        columns: Any = None,
        categorical_features: Any = "auto",
        log_features: Any = None,
        missing: str = "raise",
        cache_size: int | str = "auto",
        prefix: str = "",
    ) -> None:
        self.n_clusters = n_clusters
        self.min_cluster_size = min_cluster_size
        self.noise = noise
        self.random_state = random_state
        self.verbose = verbose
        self.columns = columns
        self.categorical_features = categorical_features
        self.log_features = log_features
        self.missing = missing
        self.cache_size = cache_size
        self.prefix = prefix

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Find the clusters. If this fails, the estimator stays as it was.

        Args:
            X: A Dask or pandas frame, or a Dask or NumPy array.
            y: Ignored. A column that it names is no feature.
            sample_weight: How often each row counts: values, or the name of a column of X.
        """
        with self._surveyed(X, sample_weight, unused=y) as (table, found, seed):
            k = None if is_auto(self.n_clusters) else int(self.n_clusters)
            (summary,) = with_distinct_rows(table, [found[NO_CLASS]], [k or 2])
            if k and (distinct := summary.count_distinct(k)) < k:
                raise ValueError(
                    f"X has only {distinct} distinct row(s) (n_samples = {summary.n_rows}), fewer "
                    f"than n_clusters = {k}. Ask for fewer clusters."
                )
            warn_of_constants(summary)
            warn_of_empty_rows(summary)
            k, trees, self.cuts_ = find_clustering(
                summary, seed, k, self._min_share(summary), self.noise
            )
            results = fit_many(table, [refinement(summary, tree, seed) for tree in trees])
            pairs = zip(results, trees, strict=True)
            self._trees = [(self._fitted_mixture(result), tree.linkage) for result, tree in pairs]
            self._row_components = None
            self._cut(k)
            self._label_rows(X)
        return self

    def fit_predict(self, X: Data, y: Data = None, sample_weight: Data = None) -> Data:
        """Fit, then `predict` the same rows."""
        self.fit(X, y, sample_weight)
        return self.predict(X) if self._row_components is None else self.labels_.copy()

    def set_n_clusters(self, n_clusters: int) -> Self:
        """Cut the tree at another number of clusters, without a fit, and set `n_clusters` to it.

        For more clusters than `gmm_` has components, a finer mixture and its tree take over. In
        `labels_`, each row goes with its likeliest component, so a few rows on the new borders may
        differ from `predict`.
        """
        check_is_fitted(self)
        most = len(self._trees[-1][1]) + 1
        if not isinstance(n_clusters, Integral) or not 1 <= n_clusters <= most:
            raise ValueError(
                f"n_clusters must be a whole number from 1 to {most}, the number of fitted "
                f"components, not {n_clusters!r}. For more, fit again with n_clusters set."
            )
        with self._all_or_nothing(n_clusters=n_clusters):
            if n_clusters != self.n_clusters_:
                self._cut(int(n_clusters))
        return self

    def summary(self) -> pd.DataFrame:
        """One row a cluster: `weight`, `rows`, and `<name>_mean` and `<name>_sd` by feature.

        The columns are those of `GaussianMixture.summary`. Noise comes last, as cluster -1.
        """
        mixture, weight = self._mixture(), self.gmm_.weight_seen_
        names, clusters = self._schema.labels(), self.component_clusters_
        table = summary_table(mixture, self._encoding, names, weight, clusters)
        return table.rename_axis("cluster")

    def _grid(self) -> list[tuple[int, ModelType]]:
        return [(1, ModelType("diag", noise=self.noise))]

    def _check_width(self, d: int) -> None:
        if not is_auto(self.n_clusters) and int(self.n_clusters) > MOST_CLUSTERS:
            raise ValueError(
                f"n_clusters={self.n_clusters} is more than the limit of {MOST_CLUSTERS}. To "
                "divide rows into more groups than that, use GaussianMixture."
            )

    def _min_share(self, summary: DataSummary) -> float | None:
        if isinstance(size := self.min_cluster_size, str):
            return None
        n_rows = max(
            summary.weight, summary.n_rows
        )  # Weights count as rows, unless they are shares.
        return size / n_rows if isinstance(size, Integral) else float(size)

    def _fitted_mixture(self, result: FitResult) -> GaussianMixture:
        shared = (*COMMON, "categorical_features", "log_features", "random_state")
        parameters = {name: getattr(self, name) for name in shared} | result.mixture.settings
        return Member(GaussianMixture(**parameters)).fitted(result, self._schema)

    def _cut(self, k: int) -> None:
        index = next(i for i, (_, linkage) in enumerate(self._trees) if len(linkage) + 1 >= k)
        self.gmm_, self.linkage_ = self._trees[index]
        self._set_clusters(cut(self.linkage_, k, self.gmm_.weights_))
        self.__dict__.pop("labels_", None)
        if self._row_components is not None:
            self.labels_ = self._segments().clusters_of(self._row_components[:, index].astype(int))

    def _set_clusters(self, clusters: IntArray) -> None:
        self.component_clusters_, self.weights_ = (
            clusters,
            np.bincount(clusters, self.gmm_.weights_),
        )
        self.n_clusters_ = len(self.weights_)

    def _label_rows(self, X: Data) -> None:
        table, decoder = self._match_features(X)
        if is_chunked(table) or is_grid(table):
            return
        self.labels_, found = self.predict(X), []
        for gmm, _ in self._trees:
            output = outputs.Output({"component": _COMPONENT}, partial(_labels, gmm._density()))
            found.append(outputs.predict(table, decoder, output, skipped=NOISE))
        self._row_components = np.column_stack(found)

    def _mixture(self) -> Mixture:
        check_is_fitted(self)
        return Member(self.gmm_).mixture

    def _segments(self) -> Segments:
        return Segments(self._density(), np.array(self.component_clusters_))

    def _renumber(self, numbers: IntArray) -> None:
        self._set_clusters(numbers[self.component_clusters_])
        if hasattr(self, "labels_"):
            self.labels_ = np.append(numbers, NOISE)[self.labels_]

    def _export_fields(self) -> dict[str, Any]:
        others = [[gmm, linkage] for gmm, linkage in self._trees if gmm is not self.gmm_]
        return super()._export_fields() | {"other_trees": others}

    def _import_fields(self, fields: Mapping[str, Any]) -> None:
        super()._import_fields(fields)
        trees = [(self.gmm_, self.linkage_), *map(tuple, fields["other_trees"])]
        for gmm, linkage in trees:
            if not isinstance(gmm, GaussianMixture) or gmm.n_features_in_ != self.n_features_in_:
                raise ValueError("a mixture has other features than the clusterer")
            checked(linkage, "linkage_", (len(gmm.weights_) - 1, 4))
            if len(linkage) and not is_valid_linkage(linkage):
                raise ValueError("linkage_ is not a tree")
        clusters = self.component_clusters_
        checked(clusters, "component_clusters_", self.gmm_.weights_.shape)
        if clusters.dtype.kind != "i" or set(clusters.tolist()) != set(range(clusters.max() + 1)):
            raise ValueError("component_clusters_ should number the clusters from 0 on")
        self._trees = sorted(trees, key=lambda tree: len(tree[1]))
        self._set_clusters(clusters)


def _labels(density: Density, rows: Rows) -> list[np.ndarray]:
    return [density.labels(rows)]
