"""Opens saved models."""

from __future__ import annotations

from typing import Any

from daskgmm import _archive
from daskgmm.bayesian import BayesianGaussianMixture
from daskgmm.classifier import GMMClassifier
from daskgmm.mixture import GaussianMixture
from daskgmm.outliers import GMMOutlierDetector
from daskgmm.search import GaussianMixtureSearch
from daskgmm.splitter import GMMFeatureSplitter

_CLASSES = (
    GaussianMixture,
    BayesianGaussianMixture,
    GaussianMixtureSearch,
    GMMClassifier,
    GMMOutlierDetector,
    GMMFeatureSplitter,
)


def load(path: Any, storage_options: dict[str, Any] | None = None) -> Any:
    """Open what an estimator's `save` wrote. No code in the file is run.

    Args:
        path: A local path or an fsspec URL.
        storage_options: Passed to fsspec, as in Dask's readers.

    Raises:
        ValueError: If the file is damaged, is no saved model, or comes from a newer release.
    """
    return _archive.read(path, storage_options or {}, {cls.__name__: cls for cls in _CLASSES})
