"""Split a bimodal column, and see what that gains a linear model.

A shop has households, who order a few items, and firms, who order many. A household's delivery
takes longer with each item, but a firm's large order goes by express. No one line fits both.
"""

from pathlib import Path

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from daskgmm import GMMFeatureSplitter, plot

rng = np.random.default_rng(0)
firm = rng.random(20_000) < 0.4
quantity = rng.normal(np.where(firm, 60, 20), np.where(firm, 9, 5))
hours = np.where(firm, 70 - 0.7 * quantity, 5 + 1.5 * quantity) + rng.normal(0, 3, len(firm))
orders = pd.DataFrame({"quantity": quantity, "hours": hours})
train, test = orders[:19_000], orders[19_000:].sort_values("quantity")

lazy = dd.from_pandas(train, npartitions=4)
splitter = GMMFeatureSplitter(columns=["quantity"], random_state=0).fit(lazy)
print(
    splitter.summary().round(2), splitter.transform(lazy).head(3).round(2), sep="\n\n", end="\n\n"
)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
plot.split(splitter, lazy, "quantity", ax=left).set_title("One column, two kinds of customer")

right.scatter(test["quantity"], test["hours"], s=8, color="silver", linewidths=0)
models = {
    "raw column": (LinearRegression(), "#D55E00"),
    "split column": (make_pipeline(splitter, LinearRegression()), "#0072B2"),
}
r2 = {}
for name, (model, colour) in models.items():
    model.fit(train[["quantity"]], train["hours"])
    r2[name] = model.score(test[["quantity"]], test["hours"])
    label = f"{name}: R² = {r2[name]:.2f}"
    right.plot(test["quantity"], model.predict(test[["quantity"]]), colour, lw=2, label=label)
    print(label)
right.set(xlabel="quantity", ylabel="hours to deliver", title="Linear regression, on held-out rows")
right.spines[["top", "right"]].set_visible(False)
right.legend(frameon=False)

Path("output").mkdir(exist_ok=True)
figure.savefig("output/split_column.png")
