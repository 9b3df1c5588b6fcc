"""Factor covariances on wide data: python -m benchmarks.factors [section ...]

`embeddings` takes minutes and 3 GB of disk, so it runs only when it is named.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import dask.array as da
import numpy as np
import zarr
from sklearn.metrics import adjusted_rand_score

from benchmarks.data import image_patches
from benchmarks.harness import fair_process, header, row, run_sections, seconds
from benchmarks.real import their_iteration
from daskgmm import GaussianMixture

TIMED_COMPONENTS, TIMED_ROWS = 16, 5000  # for scikit-learn, whose iteration is linear in both
CHUNK = 10_000


def patches():
    """50,000 × 192 colour patches, k=128, q=8: a whole fit, and 10,000 held-out rows' score"""
    X, held_out = np.split(image_patches(60_000, colour=True), [50_000])
    timed = [their_iteration(X[:TIMED_ROWS], TIMED_COMPONENTS, "full") for _ in range(3)]
    iteration = np.median(timed) * 128 / TIMED_COMPONENTS * len(X) / TIMED_ROWS
    header("Seed", "Seconds", "Passes", "Held-out score", "Full iterations of scikit-learn")
    for seed in range(3):
        model = GaussianMixture(128, covariance_type="factor", n_factors=8, random_state=seed)
        took = seconds(lambda model=model: model.fit(X))
        figures = f"{took:.1f}", model.n_passes_, f"{model.score(held_out):.1f}"
        row(seed, *figures, f"{took / iteration:.2f} of {iteration:.1f} s")


def embedding_chunks(seeds, k=256, d=768, q=16):
    """Float32 rows and their components, from one mixture of factor analysers."""
    rng = np.random.default_rng(0)
    means, loadings = rng.normal(size=(k, d)), rng.normal(size=(k, q, d)) / np.sqrt(q)
    for seed in seeds:
        rng = np.random.default_rng((1, seed))
        labels, rows = rng.integers(k, size=CHUNK), rng.standard_normal((CHUNK, d), np.float32) / 2
        for j in range(k):
            own = np.flatnonzero(labels == j)
            rows[own] += means[j] + rng.normal(size=(len(own), q)) @ loadings[j]
        yield rows, labels


def fit_store(path):
    model = GaussianMixture(256, covariance_type="factor", n_factors=16, random_state=0)
    took = seconds(lambda: model.set_params(cache_size=0).fit(da.from_zarr(path)))
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return model, took, time.process_time(), kilobytes / 1e6


def embeddings():
    """1,000,000 × 768 float32 from Zarr, k=256, q=16, with no cache, in a process of its own"""
    n_chunks = 100
    with tempfile.TemporaryDirectory() as path:
        shape = n_chunks * CHUNK, 768
        store = zarr.create_array(
            path, shape=shape, chunks=(CHUNK, 768), dtype="float32", compressors=None
        )
        for index, (rows, _) in enumerate(embedding_chunks(range(n_chunks))):
            store[index * CHUNK : (index + 1) * CHUNK] = rows
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            model, took, cpu, gigabytes = pool.submit(fit_store, path).result()
    ((rows, labels),) = embedding_chunks([n_chunks])
    agreement = adjusted_rand_score(labels, model.predict(rows))
    header("Seconds", "CPU seconds", "Passes", "Peak GB", "Held-out score", "Adjusted Rand index")
    quality = f"{model.score(rows):.1f}", f"{agreement:.3f}"
    row(f"{took:.0f}", f"{cpu:.0f}", model.n_passes_, f"{gigabytes:.2f}", *quality)


if __name__ == "__main__":
    fair_process()
    GaussianMixture(4, covariance_type="factor").fit(image_patches(400, colour=True))  # compiles
    run_sections([patches, embeddings] if "embeddings" in sys.argv else [patches])
