"""Random chains of Dask operations, with Dask's own `compute()` as the truth.

    python -m benchmarks.chains [how many] [first seed]

Each chain is fitted, scored, predicted, transformed and written, and then paired with its labels.
A chain is right, refused (only its labels can be, with the cure), or wrong.
"""

import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from daskgmm import GaussianMixture, GMMClassifier

N, FEATURES = 480, ["a", "b"]
RNG = np.random.default_rng(0)
Y = RNG.integers(3, size=N)
# The label can be read off the features, so a wrong pair shows. Each file holds one day.
TABLE = pd.DataFrame(RNG.normal(size=(N, 2)) + 20 * Y[:, None], columns=FEATURES).assign(
    y=Y,
    id=RNG.permutation(N),
    group=RNG.integers(12, size=N),
    minute=np.arange(N) // 60 * 1440 + RNG.integers(5, size=N),
    shop=RNG.choice(["north", "south"], N),
    spare=0.0,
    other=1.0,
)
GROUPS = pd.DataFrame({"group": RNG.permutation(12)}, index=RNG.permutation(12))


def groups(n):
    return dd.from_pandas(GROUPS, npartitions=n)


def melt(rows):
    kept = [name for name in rows.columns if name not in ("spare", "other")]
    melted = rows.melt(kept, ["spare", "other"], var_name="which", value_name="value")
    return melted.drop(columns=["which", "value"]).assign(spare=0.0, other=1.0)


KEEPING = {
    "filter": lambda rows: rows[rows.id % 5 > 0],
    "pushed filter": lambda rows: rows[rows.minute > 2000],
    "loc": lambda rows: rows.loc[rows.id > 9],
    "dropna": lambda rows: rows.dropna(),
    "assign": lambda rows: rows.assign(a=rows.a + rows.spare),
    "rename": lambda rows: rows.rename(columns={"a": "c"}).rename(columns={"c": "a"}),
    "astype": lambda rows: rows.astype({"group": "int32", "b": "float32"}),
    "scale": lambda rows: rows.assign(a=rows.a / rows.other.mean()),
    "repartition": lambda rows: rows.repartition(npartitions=3),
    "repartition by size": lambda rows: rows.repartition(partition_size="6kB"),
    "categorize": lambda rows: rows.categorize(["shop"]),
    "lookup": lambda rows: rows.merge(GROUPS, on="group", how="left"),
    "own function": lambda rows: rows.map_partitions(lambda part: part.iloc[:, :]),
    "persist": lambda rows: rows.persist(),
}
MOVING = {
    "merge": lambda rows: rows.merge(groups(3), on="group", broadcast=False),
    "broadcast merge": lambda rows: rows.merge(groups(2), on="group", broadcast=True),
    "merge from the right": lambda rows: groups(1).merge(rows, on="group"),
    "drop_duplicates": lambda rows: rows.drop_duplicates(subset=["id"]),
    "shuffle": lambda rows: rows.shuffle("group", ignore_index=True),
    "set_index": lambda rows: rows.assign(key=rows.group).set_index("key").reset_index(drop=True),
    "sort_values": lambda rows: rows.sort_values("group"),
    "sort within partitions": lambda rows: rows.sort_values("minute"),
    "index within partitions": lambda rows: rows.assign(key=rows.minute).set_index("key"),
    "groupby": lambda rows: rows.groupby("id").first().reset_index(),
    "melt": melt,
}
DRAWING = {
    "sample": lambda rows: rows.sample(frac=0.7, random_state=0),
    "random_split": lambda rows: rows.random_split([0.8, 0.2], random_state=0, shuffle=True)[0],
    "split of a selection": lambda rows: (
        rows.drop(columns="minute").random_split([0.8, 0.2], random_state=0)[0].assign(minute=3000)
    ),
}
STEPS = KEEPING | MOVING | DRAWING
X_FORMS = {
    "frame": lambda rows: rows[FEATURES],
    "wide frame": lambda rows: rows,
    "opaque frame": lambda rows: rows[FEATURES].map_partitions(pd.DataFrame.copy),
    "array": lambda rows: rows[FEATURES].to_dask_array(),
}
Y_FORMS = {
    "series": lambda column: column,
    "series in two parts": lambda column: column.repartition(npartitions=2),
    "array": lambda column: column.to_dask_array(),
    "pandas": lambda column: column.compute(),
    "numpy": lambda column: column.compute().to_numpy(),
}


def open_sources(folder):
    rows = dd.from_pandas(TABLE, npartitions=8)
    rows.to_parquet(folder / "parquet", write_index=False)
    rows.to_csv(folder / "csv" / "*.csv", index=False)
    return {
        "parquet": dd.read_parquet(folder / "parquet"),
        "csv": dd.read_csv(folder / "csv" / "*.csv"),
        "pandas": dd.from_pandas(TABLE, npartitions=4),
    }


@cache
def judges(on_arrays):
    X = TABLE[FEATURES].to_numpy() if on_arrays else TABLE[FEATURES]
    return GaussianMixture().fit(X), GMMClassifier(1).fit(X, Y)


@dataclass(frozen=True)
class Chain:
    source: str
    steps: tuple[str, ...]
    x_form: str
    y_form: str

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng(seed)
        source = rng.choice(["parquet", "parquet", "csv", "pandas"])
        steps = rng.choice(list(STEPS), rng.integers(1, 4), replace=False)
        forms = rng.choice(list(X_FORMS)), rng.choice(["series", "series", *Y_FORMS])
        return cls(str(source), tuple(steps.tolist()), *map(str, forms))

    def outcome(self, sources, folder):
        """Either "right", "refused" or "Dask fails". A wrong result raises an error."""
        # After a shuffle whose order differs from run to run, a draw has no one true result.
        is_repeatable = bool(DRAWING.keys() & self.steps) or not MOVING.keys() & self.steps
        with dask.config.set({"dataframe.shuffle.method": "tasks"} if is_repeatable else {}):
            try:
                rows = sources[self.source]
                for step in self.steps:
                    rows = STEPS[step](rows)
                X, y = X_FORMS[self.x_form](rows), Y_FORMS[self.y_form](rows.y)
                truth = X.compute()
                dask.compute(y)
            except Exception:
                return "Dask fails"
            check_rows(X, truth, is_repeatable, folder)
            return check_labels(X, y, truth)


def features(table):
    return np.asarray(table[FEATURES] if isinstance(table, pd.DataFrame) else table, float)


def check_rows(X, truth, in_order, folder):
    """Each call must see the rows of `truth`. A row's log density tells it from all others."""
    is_array = isinstance(truth, np.ndarray)
    (mixture, _), arrange = judges(is_array), np.asarray if in_order else np.sort
    fitted = GaussianMixture(columns=None if is_array else FEATURES).fit(X)
    assert fitted.weight_seen_ == len(truth)
    assert_allclose(fitted.means_[0], features(truth).mean(axis=0))
    assert_allclose(mixture.score(X), mixture.score(truth))
    expected = arrange(mixture.score_samples(truth))
    assert len(mixture.predict(X).compute()) == len(truth)
    assert_allclose(arrange(mixture.score_samples(X).compute()), expected)
    if not is_array:
        appended = mixture.transform(X, append=True)[[*FEATURES, "log_density"]]
        appended.to_parquet(folder / "out", overwrite=True, write_index=False)
        written = dd.read_parquet(folder / "out").compute()
        assert_allclose(arrange(written.log_density), expected)
        assert_allclose(mixture.score_samples(written), written.log_density)


def check_labels(X, y, truth):
    is_array = isinstance(truth, np.ndarray)
    _, classifier = judges(is_array)
    try:
        assert classifier.score(X, y) == 1
        fitted = GaussianMixture(columns=None if is_array else FEATURES).fit(X, sample_weight=y)
    except ValueError as error:
        if "persist()" not in str(error) and "sort=False" not in str(error):
            raise
        return "refused"
    expected = np.average(features(truth), axis=0, weights=classifier.predict(truth))
    assert_allclose(fitted.means_[0], expected)
    return "right"


def main(n_chains=300, first_seed=0):
    warnings.simplefilter("ignore")
    counts = Counter(right=0, refused=0, wrong=0)
    with tempfile.TemporaryDirectory() as name:
        sources = open_sources(folder := Path(name))
        for seed in range(first_seed, first_seed + n_chains):
            chain, detail = Chain.draw(seed), ""
            try:
                outcome = chain.outcome(sources, folder)
            except Exception as error:
                outcome, detail = "wrong", repr(error)[:200]
            counts[outcome] += 1
            if outcome != "right":
                print(seed, outcome, *vars(chain).values(), detail, flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
