"""Fit and score on a Dask cluster. The workers make the rows, and the rows never leave them.

python examples/cluster.py                   # starts two workers on this machine
python examples/cluster.py tls://host:8786   # uses a cluster from cluster-configs/
"""

import argparse

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

from daskgmm import GaussianMixture

SHARES = [0.5, 0.3, 0.2]
CENTRES = np.array([[0.0, 0.0, 0.0], [3.0, 1.0, 0.0], [5.0, 4.0, 2.0]])


def make_partition(seed, n_rows=125_000):
    """Seeded, so that a partition which is lost with its worker comes back the same."""
    rng = np.random.default_rng(seed)
    centres = rng.choice(CENTRES, n_rows, p=SHARES)
    return pd.DataFrame(rng.normal(centres), columns=["x", "y", "z"])


def make_rows():
    """Two million lazy rows. Yours might be `dd.read_parquet`, on storage that all workers see."""
    return dd.from_map(make_partition, range(16), meta=make_partition(0, 0))


def connect(address):
    if address:
        return Client(address)
    return Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )


def main():
    parser = argparse.ArgumentParser(description="Fit a Gaussian mixture on a Dask cluster.")
    parser.add_argument("address", nargs="?", help="the scheduler's; without it, start a cluster")
    with connect(parser.parse_args().address) as client:
        rows = make_rows()
        model = GaussianMixture(3, random_state=0).fit(rows)
        counts = model.predict(rows).value_counts(split_out=1).compute().sort_index()
        print(f"{counts.sum():,} rows, {model.n_passes_} passes, {len(client.nthreads())} workers")

    found = pd.DataFrame(model.means_, columns=model.feature_names_in_)
    print(found.assign(weight=model.weights_, rows=counts).round(2))


if __name__ == "__main__":
    main()
