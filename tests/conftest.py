import hashlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Numba's cache misses a change in another file, so each state of the kernels gets its own.
_kernels = sorted((Path(__file__).parents[1] / "daskgmm" / "_kernels").glob("*.py"))
_digest = hashlib.sha256(b"".join(file.read_bytes() for file in _kernels)).hexdigest()[:12]
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(tempfile.gettempdir()) / f"daskgmm-{_digest}"))
os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module")
def cluster_client():
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        yield client


@pytest.fixture
def client(cluster_client):
    """Two worker processes, as the active scheduler."""
    import dask

    with cluster_client.as_current(), dask.config.set(scheduler=cluster_client):
        yield cluster_client
