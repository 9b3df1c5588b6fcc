"""How often default fits find known clusters: python -m benchmarks.quality [seeds] [word ...]

Run it before and after a change to the start, the stopping rule or the prior. A rule that moves no
line here, on seeds that it was not chosen on, earns nothing. Words choose cases by name.
"""

import sys
import time
import warnings

import numpy as np
from sklearn.metrics import adjusted_rand_score

from benchmarks.clusters import MISLEADING
from benchmarks.data import HARD_CASES
from benchmarks.harness import header, row
from daskgmm import GaussianMixture


def outcome(case, seed):
    """The adjusted Rand index, the overlap of the worst-found cluster, and seconds."""
    options = {"covariance_type": case.covariance_type, "random_state": seed, **case.options}
    began = time.process_time()
    model = GaussianMixture(case.k, **options).fit(case.X, sample_weight=case.sample_weight)
    seconds, known = time.process_time() - began, case.labels >= 0
    truth, found = case.labels[known], model.predict(case.X)[known] + 1
    table = np.zeros((truth.max() + 1, case.k + 1))
    np.add.at(table, (truth, found), 1)
    # The Rand index hardly sees a lost small cluster, so each also gets its best Jaccard index.
    overlaps = table / (table.sum(axis=0) + table.sum(axis=1, keepdims=True) - table)
    return adjusted_rand_score(truth, found), overlaps.max(axis=1).min(), seconds


def main(n_seeds=10, words=()):
    header("Case", "Mean ARI", "Worst ARI", "Mean of the worst cluster's overlap", "CPU ms")
    every = []
    for name, make in (HARD_CASES | MISLEADING).items():
        if not words or any(word in name for word in words):
            found = np.array([outcome(make(seed), seed) for seed in range(100, 100 + n_seeds)])
            every.append([*found.mean(axis=0)[:2], np.median(found[:, 2])])
            ari, overlap, seconds = every[-1]
            row(
                name,
                f"{ari:.3f}",
                f"{found[:, 0].min():.3f}",
                f"{overlap:.3f}",
                f"{1e3 * seconds:.0f}",
            )
    ari, overlap, seconds = np.mean(every, axis=0)
    row("all", f"{ari:.3f}", "", f"{overlap:.3f}", f"{1e3 * seconds:.0f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    numbers = [int(word) for word in sys.argv[1:] if word.isdigit()]
    main(*numbers[:1], words=[word for word in sys.argv[1:] if not word.isdigit()])
