"""Classify two moons and flag their outliers: a few Gaussians can follow a curved shape."""

from pathlib import Path

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import make_moons

from daskgmm import GMMClassifier, GMMOutlierDetector, plot

points, labels = make_moons(3000, noise=0.12, random_state=0)
table = pd.DataFrame(points, columns=["x", "y"]).assign(moon=np.where(labels, "lower", "upper"))
train, test = (
    dd.from_pandas(table[:2000], npartitions=4),
    dd.from_pandas(table[2000:], npartitions=2),
)

classifier = GMMClassifier(4, random_state=0).fit(train, "moon")
accuracy = classifier.score(test, "moon")
print(f"Accuracy on held-out rows: {accuracy:.1%}")

detector = GMMOutlierDetector(8, threshold=0.98, columns=["x", "y"], random_state=0).fit(train)
flagged = detector.transform(train)["is_outlier"].sum().compute()
print(f"Flagged {flagged} of {len(train):,} rows")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
plot.boundary(classifier, test, "moon", ax=left).set_title("Classifier: four components a class")
plot.boundary(detector, train, ax=right).set_title("Detector: the least likely 2%")

Path("output").mkdir(exist_ok=True)
figure.savefig("output/moons.png")
