"""Find water masses in a Zarr store of a made-up ocean, and map them. It needs xarray and zarr."""

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

from daskgmm import GaussianMixture

# Three water masses meet at two wavy fronts. Land, and a cell in a hundred, have no values.
rng = np.random.default_rng(0)
axes = xr.Coordinates({"month": [1, 7], "lat": np.arange(-70, 70, 0.5), "lon": np.arange(360.0)})
month, lat, lon = xr.broadcast(*axes.values())
poleward = abs(lat + 8 * np.cos(np.pi * month / 6) + 5 * np.sin(np.radians(5 * lon) + month))
truth = np.digitize(poleward + rng.normal(0, 1.5, lat.shape), [18, 45])
sea = np.sin(np.radians(2 * lon + lat)) + 0.4 * np.cos(np.radians(5 * lat - 3 * lon)) < 0.8
values = rng.normal(np.array([[28, 34.6], [20, 36.0], [6, 34.0]])[truth], [2, 0.25])
ocean = xr.Dataset({"temperature": (lat.dims, values[..., 0])}, axes)
ocean["salinity"] = lat.dims, values[..., 1]
ocean = ocean.where(sea & (rng.random(lat.shape) > 0.01))
ocean.chunk(month=1, lat=140).to_zarr("output/ocean.zarr", mode="w", consolidated=False)

ocean = xr.open_zarr("output/ocean.zarr", consolidated=False)
area = np.cos(np.radians(ocean.lat))
model = GaussianMixture(3, columns=["temperature", "salinity"], missing="skip", random_state=0)
model.fit(ocean, sample_weight=area)
print(model.summary().round(2).to_string())

masses = model.predict(ocean)  # lazy, with the store's dimensions and chunks
masses.plot(
    col="month",
    levels=np.arange(-0.5, 3),
    cmap="viridis",
    aspect=1.6,
    cbar_kwargs={"ticks": range(3)},
)
plt.savefig("output/water_masses.png")
