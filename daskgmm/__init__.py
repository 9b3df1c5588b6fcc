"""Gaussian mixture models for Dask, pandas and NumPy."""

from daskgmm import plot
from daskgmm._estimators.bayesian import BayesianGaussianMixture
from daskgmm._estimators.classifier import GMMClassifier
from daskgmm._estimators.clusterer import GMMClusterer
from daskgmm._estimators.mixture import GaussianMixture
from daskgmm._estimators.outliers import GMMOutlierDetector
from daskgmm._estimators.per_group import PerGroup
from daskgmm._estimators.saving import load
from daskgmm._estimators.search import GaussianMixtureSearch
from daskgmm._estimators.splitter import GMMFeatureSplitter

__version__ = "0.4.0"

__all__ = [
    "BayesianGaussianMixture",
    "GMMClassifier",
    "GMMClusterer",
    "GMMFeatureSplitter",
    "GMMOutlierDetector",
    "GaussianMixture",
    "GaussianMixtureSearch",
    "PerGroup",
    "load",
    "plot",
]
