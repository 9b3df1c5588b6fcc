"""How many components? Search a grid by BIC, or let a Bayesian fit empty those it does not need."""

from pathlib import Path

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np

from daskgmm import BayesianGaussianMixture, GaussianMixtureSearch, plot

rng = np.random.default_rng(0)
groups = [  # mean, covariance, rows
    ([0, 0], [[2.0, 1.4], [1.4, 1.6]], 2000),
    ([5, 1], [[0.3, 0.0], [0.0, 1.5]], 1500),
    ([1, 5], [[2.5, -0.8], [-0.8, 0.6]], 1000),
    ([8, 5], [[0.3, 0.0], [0.0, 0.3]], 500),
]
X = da.from_array(np.vstack([rng.multivariate_normal(*group) for group in groups]), (1000, 2))

search = GaussianMixtureSearch(range(1, 8), random_state=0).fit(X)
print(f"{len(search.results_)} candidates in {search.n_passes_} passes. The best by BIC:")
print(search.results_.nsmallest(3, "bic")[["n_components", "covariance_type", "bic"]].round())

bayesian = BayesianGaussianMixture(10, random_state=0).fit(X)
print("\nThe Bayesian weights, given 10 components:", bayesian.weights_.round(2))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
plot.selection(search, ax=left).set_title("The search")
plot.clusters(bayesian, X, ax=right).set_title("The Bayesian fit: what is left of 10 components")

Path("output").mkdir(exist_ok=True)
figure.savefig("output/choose_model.png")
