"""Model 192 correlated columns, the pixels of small patches of a photograph, and fill in gaps.

A diagonal covariance knows nothing of neighbouring pixels, and a full one has 18,528 parameters a
component. Eight factors take a tenth of that.
"""

from pathlib import Path

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_image

from daskgmm import GaussianMixture

rng = np.random.default_rng(0)
photograph = load_sample_image("china.jpg")
photograph = (photograph + rng.random(photograph.shape)).astype(np.float32) / 256

# Learn from the lower part of the picture, and hold out a square of its top.
windows = sliding_window_view(photograph[168:], (8, 8, 3))[::5, ::5]
patches = da.from_array(windows.reshape(-1, 192), chunks=(2000, 192))
square = photograph[40:168, 130:258]
tiles = square.reshape(16, 8, 16, 8, 3).swapaxes(1, 2).reshape(-1, 192)
lost = np.repeat(rng.random((len(tiles), 64)) < 0.7, 3, axis=1)
damaged = np.where(lost, np.nan, tiles)

pictures, errors = {"original": tiles, "70% of the pixels lost": np.nan_to_num(damaged)}, {}
for kind in "diag", "factor":
    model = GaussianMixture(16, covariance_type=kind, n_factors=8, random_state=0).fit(patches)
    pictures[f'filled by "{kind}"'] = filled = model.impute(damaged)
    errors[kind] = np.sqrt(np.mean((filled - tiles)[lost] ** 2))
    print(f"{kind}: held-out score {model.score(tiles):.0f}, error in the gaps {errors[kind]:.3f}")
print("loadings_:", model.loadings_.shape)

figure, axes = plt.subplots(1, 4, figsize=(11, 3.1), layout="constrained")
for ax, (title, rows) in zip(axes, pictures.items(), strict=True):
    ax.imshow(rows.reshape(16, 16, 8, 8, 3).swapaxes(1, 2).reshape(square.shape).clip(0, 1))
    ax.set(title=title, xticks=[], yticks=[])

Path("output").mkdir(exist_ok=True)
figure.savefig("output/wide_data.png")
