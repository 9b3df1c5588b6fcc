"""Scale, reduce and classify in one Dask-ML pipeline, and tune it by cross-validation."""

from pathlib import Path

import dask.array as da
import numpy as np
from dask_ml.decomposition import PCA
from dask_ml.model_selection import GridSearchCV, train_test_split
from dask_ml.preprocessing import StandardScaler
from sklearn.datasets import make_circles
from sklearn.pipeline import make_pipeline

from daskgmm import GMMClassifier, plot

# Two rings, hidden in six noisy columns of very different units.
rng = np.random.default_rng(0)
rings, labels = make_circles(6000, noise=0.1, factor=0.5, random_state=0)
columns = (rings @ rng.normal(size=(2, 6)) + rng.normal(0, 0.05, (6000, 6))) * np.logspace(0, 5, 6)
X, y = da.from_array(columns, (1500, 6)), da.from_array(labels, 1500)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.25, random_state=0)

prepare = make_pipeline(StandardScaler(), PCA(2, random_state=0))
classifier = GMMClassifier(random_state=0)

# Dask-ML's search loads whole folds into memory, which its own PCA refuses: so reduce first.
search = GridSearchCV(classifier, {"n_components": [1, 3, 6]}, cv=3, refit=False)
results = search.fit(prepare.fit_transform(X_train), y_train).cv_results_
best = results["params"][results["mean_test_score"].argmax()]
print("Best:", best)

pipeline = make_pipeline(prepare, classifier.set_params(**best)).fit(X_train, y_train)
print("Predictions are lazy:", pipeline.predict(X_test))
accuracy = pipeline.score(X_test, y_test)
print(f"Accuracy on held-out rows: {accuracy:.1%}")

ax = plot.boundary(classifier, prepare.transform(X_test), y_test)
ax.set(xlabel="principal component 1", ylabel="principal component 2")
ax.set_title("What the pipeline's last step sees")

Path("output").mkdir(exist_ok=True)
ax.figure.savefig("output/pipeline.png")
