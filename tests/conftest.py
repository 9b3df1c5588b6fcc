import os

import pytest
from hypothesis import settings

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
