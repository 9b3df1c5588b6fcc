"""Fit, score and draw Parquet files without ever holding them in memory.

    python examples/out_of_core.py [FILES]

Each file has 250,000 rows (8 MB), and there are 8 unless told. More files take longer, but need
no more memory.
"""

import sys

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from daskgmm import GaussianMixture, plot

STATES = [[40, 1.0, 2.0, 200], [62, 2.5, 3.5, 900], [75, 3.0, 6.0, 1400]]  # idle, busy, strained


def readings(seed):
    """One file of a machine's sensor readings."""
    rng = np.random.default_rng(seed)
    means = rng.choice(STATES, 250_000, p=[0.3, 0.6, 0.1])
    values = rng.normal(means, [5, 0.4, 0.7, 150])
    return pd.DataFrame(values, columns=["temperature", "pressure", "vibration", "speed"])


n_files = int(sys.argv[1]) if len(sys.argv) > 1 else 8
dd.from_map(readings, range(n_files)).to_parquet("output/readings", overwrite=True)
table = dd.read_parquet("output/readings")

# By default, blocks stay cached as far as memory allows. With 0, each pass reads the files again.
model = GaussianMixture(3, cache_size=0, random_state=0).fit(table)
print(f"Fitted {model.weight_seen_:,.0f} rows in {model.n_passes_} passes:\n")
print(model.summary().filter(regex="weight|mean").round(2))

model.transform(table, append=True).to_parquet("output/readings_scored", overwrite=True)

# Each plot reads one bounded sample.
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
plot.clusters(model, table, ax=left).set_title("All four sensors")
plot.density(model, table, "temperature", ax=right).set_title("One of them")
figure.savefig("output/out_of_core.png")
