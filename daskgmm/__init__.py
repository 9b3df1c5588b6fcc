"""Gaussian mixture models for Dask, pandas and NumPy."""

from daskgmm import plot
from daskgmm.bayesian import BayesianGaussianMixture
from daskgmm.classifier import GMMClassifier
from daskgmm.mixture import GaussianMixture
from daskgmm.outliers import GMMOutlierDetector
from daskgmm.saving import load
from daskgmm.search import GaussianMixtureSearch
from daskgmm.splitter import GMMFeatureSplitter

__version__ = "0.2.0"

__all__ = [
    "BayesianGaussianMixture",
    "GMMClassifier",
    "GMMFeatureSplitter",
    "GMMOutlierDetector",
    "GaussianMixture",
    "GaussianMixtureSearch",
    "load",
    "plot",
]
