"""Find a small anomalous group: ten wines of another cultivar among 119 ordinary ones.

They resemble each other, so they get a component of their own, and a plain density would call
them likely. The method "component" flags the rows of light components instead.

Data: Forina's wines (UCI) as in scikit-learn, with the rows of ODDS (Sathe and Aggarwal 2016).
"""

from pathlib import Path

import dask.dataframe as dd
import matplotlib.pyplot as plt
from sklearn.datasets import load_wine

from daskgmm import GMMOutlierDetector, plot

odd = [57, 16, 32, 7, 56, 48, 9, 37, 5, 53]
wines = dd.from_pandas(load_wine(as_frame=True).data.loc[[*odd, *range(59, 178)]], npartitions=2)

detector = GMMOutlierDetector(method="component", random_state=0).fit(wines)

# The threshold is the probability of the light component. Moving it needs no new fit.
for threshold in 0.5, 0.99, 0.9999:
    flags = detector.set_threshold(threshold).transform(wines)["is_outlier"].compute()
    found, false_alarms = flags[odd].sum(), flags.drop(odd).sum()
    print(f"probability > {threshold}: {found} of 10 found, {false_alarms} false alarms")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
plot.clusters(detector.gmm_, wines, ["alcohol", "proline"], ax=left)
left.set_title("Two of the 13 columns")
plot.scores(detector, wines, ax=right).set_title(f"Flagged at a probability above {threshold}")

Path("output").mkdir(exist_ok=True)
figure.savefig("output/wine_anomalies.png")
