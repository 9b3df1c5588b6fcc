"""All that the plain Python modules call in this folder."""

from daskgmm._kernels.compiled.cache import is_kept
from daskgmm._kernels.compiled.class_scores import log_softmax, student_mixtures
from daskgmm._kernels.compiled.columns import add_power_sums, describe
from daskgmm._kernels.compiled.compiler import LOADERS
from daskgmm._kernels.compiled.conditionals import highest, regress, surprises
from daskgmm._kernels.compiled.factors import FactorSweeper
from daskgmm._kernels.compiled.grouped import regress_runs, sweep_runs
from daskgmm._kernels.compiled.launch import Sweeper
from daskgmm._kernels.compiled.quantiles import search_quantiles

__all__ = [
    "LOADERS",
    "FactorSweeper",
    "Sweeper",
    "add_power_sums",
    "describe",
    "highest",
    "is_kept",
    "log_softmax",
    "regress",
    "regress_runs",
    "search_quantiles",
    "student_mixtures",
    "surprises",
    "sweep_runs",
]
