"""mclust's models: python -m benchmarks.covariances [section ...]"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Ellipse

from benchmarks.harness import fair_process, header, row, run_sections, seconds
from daskgmm import GaussianMixtureSearch

MCLUST = """
suppressMessages(library(mclust)); set.seed(1); X <- read.csv(commandArgs(TRUE), header=FALSE)
took <- system.time(best <- Mclust(X, verbose=FALSE))
cat(took[["elapsed"]], best$modelName, best$G, -best$bic)
"""
MODELS = [
    ["EII", "EEI", "EVI", "EEE", "EVE", "EEV", "EVV"],
    ["VII", "VEI", "VVI", "VEE", "VVE", "VEV", "VVV"],
]
ALIASES = {"VII": "spherical", "VVI": "diag", "EEE": "tied", "VVV": "full"}


def tilted_clusters(n, d, k=6):
    """Overlapping clusters of one shape, each with a volume and axes of its own."""
    rng = np.random.default_rng(0)
    labels, X = rng.integers(k, size=n), rng.normal(size=(n, d)) * np.geomspace(2, 0.5, d)
    for j in range(k):
        axes = np.linalg.qr(rng.normal(size=(d, d)))[0] * rng.uniform(0.6, 1.6)
        X[labels == j] = X[labels == j] @ axes + rng.normal(size=d) * 3
    return X


def search():
    """126 candidates: 14 models, and 1 to 9 components. mclust needs R, with that package."""
    header("Rows × columns", "Library", "Seconds", "Passes", "Choice", "BIC")
    small, model = tilted_clusters(9083, 4), GaussianMixtureSearch(covariance_type="all")
    model.set_params(random_state=0, verbose=0).fit(small[:300])  # compiles
    for X in small, da.from_array(tilted_clusters(2_000_000, 8), chunks=(125_000, 8)):
        took = seconds(lambda X=X: model.fit(X))
        choice = "{covariance_type}, {n_components}".format(**model.best_params_)
        figures = f"{took:.1f}", model.n_passes_, choice, f"{model.bic(X):,.1f}"
        row("{:,} × {}".format(*X.shape), "daskgmm", *figures)
    if shutil.which("Rscript"):
        with tempfile.TemporaryDirectory() as folder:
            np.savetxt(path := Path(folder) / "rows.csv", small, delimiter=",")
            command = ["Rscript", "-e", MCLUST.strip().replace("\n", "; "), str(path)]
            took, name, k, bic = subprocess.check_output(command, text=True).split()
        row("9,083 × 4", "mclust", f"{float(took):.1f}", "", f"{name}, {k}", f"{float(bic):,.1f}")


def picture():
    """Draws docs/images/covariances.png"""
    figure, grid = plt.subplots(2, 7, figsize=(11, 3.9), layout="constrained")
    centres, colours = [(-1.5, -1.3), (1.6, -1.1), (0, 1.5)], ["#0072B2", "#E69F00", "#009E73"]
    sizes = {"E": [1.5] * 3, "V": [0.9, 1.4, 2.0]}
    stretches = {"I": [1] * 3, "E": [1.5] * 3, "V": [2.4, 1.15, 1.55]}
    angles = {"I": [0] * 3, "E": [35] * 3, "V": [110, 50, -15]}
    for ax, name in zip(grid.flat, np.ravel(MODELS), strict=True):
        parts = centres, colours, sizes[name[0]], stretches[name[1]], angles[name[2]]
        for centre, colour, size, stretch, angle in zip(*parts, strict=True):
            look = {"facecolor": (colour, 0.35), "edgecolor": colour}
            ax.add_patch(Ellipse(centre, size * stretch, size / stretch, angle=angle, **look))
        ax.set(xlim=(-3.5, 3.5), ylim=(-3.3, 3.3), xticks=[], yticks=[], aspect="equal")
        ax.set_title(f"{name} = {ALIASES[name]}" if name in ALIASES else name, fontsize=11)
        ax.spines[:].set_color("#C8C8C8")
    grid[0, 0].set_ylabel("equal volumes")
    grid[1, 0].set_ylabel("varying volumes")
    figure.savefig(Path(__file__).parents[1] / "docs/images/covariances.png", dpi=90)


if __name__ == "__main__":
    fair_process()
    run_sections([search, picture])
