"""All that the plain Python modules call in this folder."""

from daskgmm._kernels.compiled.columns import add_power_sums, describe
from daskgmm._kernels.compiled.conditionals import highest, regress, surprises
from daskgmm._kernels.compiled.factor_screen import sum_factor_squares
from daskgmm._kernels.compiled.factors import add_factor_moments, factor_distances
from daskgmm._kernels.compiled.grouped import sweep_runs
from daskgmm._kernels.compiled.launch import Sweeper, sparse_moments
from daskgmm._kernels.compiled.quantiles import search_quantiles

__all__ = [
    "Sweeper",
    "add_factor_moments",
    "add_power_sums",
    "describe",
    "factor_distances",
    "highest",
    "regress",
    "search_quantiles",
    "sparse_moments",
    "sum_factor_squares",
    "surprises",
    "sweep_runs",
]
