"""All that touches Dask: input to blocks, scans, the cache and lazy outputs. No Gaussians."""
