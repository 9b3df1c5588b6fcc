"""The compiled kernels: python -m benchmarks.kernels [section ...]"""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.data import image_patches
from benchmarks.harness import fair_process, header, medians, row, run_sections, timed
from daskgmm import GaussianMixture

TWO_FITS = """
import time
import numpy as np
from daskgmm import GaussianMixture
rng = np.random.default_rng(0)
X = rng.normal(rng.normal(0, 2, ({k}, {d}))[rng.integers({k}, size=200_000)])
for _ in range(2):
    start = time.process_time()
    GaussianMixture({k}, covariance_type="{kind}", random_state=0).fit(X)
    print(time.process_time() - start)
"""


def compiling():
    """CPU seconds that an empty cache adds to a fit of 200,000 rows"""
    header("Model", "Columns", "Compiling", "The fit")
    for kind, k, d in ("full", 8, 3), ("full", 8, 8), ("diag", 64, 32):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-P", "-c", TWO_FITS.format(kind=kind, k=k, d=d)]
            printed = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache})
        first, second = map(float, printed.split())
        row(f"{kind}, k={k}", d, f"{first - second:.1f}", f"{second:.2f}")


def screening():
    """ns a row to predict 30,000 grey patches, also with missing values or a category"""
    rng, X = np.random.default_rng(0), image_patches(30_000)
    incomplete = [np.where(rng.random(X.shape) < share, np.nan, X) for share in (0.001, 0.1)]
    frame = pd.DataFrame(X).add_prefix("pixel ").assign(shade=pd.qcut(X[:, 0], 5, list("abcde")))
    header("Model", "Complete", "0.1% missing", "10% missing", "A category")
    for kind, k in ("diag", 256), ("full", 64), ("factor", 64):
        make = partial(GaussianMixture, k, covariance_type=kind, random_state=0)
        plain, mixed = make(missing="marginalize").fit(X), make().fit(frame)
        jobs = [partial(plain.predict, rows) for rows in (X, *incomplete)]
        found = medians(*map(timed, [*jobs, partial(mixed.predict, frame)]), runs=3)
        row(f"{kind}, k={k}", *(f"{took / len(X) * 1e9:,.0f}" for took in found))


if __name__ == "__main__":
    fair_process()
    run_sections([compiling, screening])
