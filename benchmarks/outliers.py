"""The default detector beside IsolationForest: python -m benchmarks.outliers FOLDER

Each Parquet file in the folder is one data set, with a 0 or 1 in its column `outlier`.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from benchmarks.harness import header, row
from daskgmm import GMMOutlierDetector

if __name__ == "__main__":
    warnings.simplefilter("ignore")  # some sets have constant columns
    tables = [pd.read_parquet(file) for file in sorted(Path(sys.argv[1]).glob("*.parquet"))]
    sets = [(table.drop(columns="outlier"), table["outlier"]) for table in tables]
    header("Detector", f"Mean ROC AUC over {len(sets)} sets", "Worst of five seeds")
    for kind in IsolationForest, GMMOutlierDetector:
        by_seed = [
            np.mean(
                [roc_auc_score(y, -kind(random_state=s).fit(X).score_samples(X)) for X, y in sets]
            )
            for s in range(5)
        ]
        row(kind.__name__, f"{np.mean(by_seed):.3f}", f"{min(by_seed):.3f}")
