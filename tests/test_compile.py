"""`python -m daskgmm.compile`, and new processes after it."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "daskgmm.compile"]

LARGE_WORK = """
import numpy as np
from numba.core import event
from daskgmm import GaussianMixture

rng = np.random.default_rng(3)
X = rng.normal(rng.normal(0, 5, (3, 8))[rng.integers(3, size=20_000)])
incomplete = np.where(rng.random(X.shape) < 0.1, np.nan, X)
with event.install_recorder("numba:compile") as recorder:
    for kind in "full", "tied", "diag", "spherical", "factor":
        model = GaussianMixture(3, covariance_type=kind, missing="marginalize").fit(X)
        model.predict(incomplete)
    model.explain(X[:100])
print(len(recorder.buffer))
"""


def test_nothing_is_left_to_compile():
    done = subprocess.run(COMMAND, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "kernels are in" in done.stdout
    assert subprocess.check_output([sys.executable, "-c", LARGE_WORK], text=True).strip() == "0"


def test_a_cache_that_cannot_be_written_is_an_error(tmp_path):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    program = f"{full_disk}; from daskgmm.compile import main; main()"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-B", "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Set NUMBA_CACHE_DIR" in done.stderr
