# Scheduler, workers and client use this one image, so their versions agree.
FROM python:3.11-slim

WORKDIR /app
COPY LICENSE README.md pyproject.toml ./
COPY daskgmm daskgmm
RUN pip install --no-cache-dir . bokeh

COPY examples/cluster.py examples/
COPY cluster-configs/dask.yaml cluster-configs/

RUN useradd --create-home --uid 1000 dask
USER 1000
WORKDIR /app/cluster-configs
ENV DASK_CONFIG=dask.yaml NUMBA_CACHE_DIR=/home/dask/numba

# New workers load the kernels from this cache, if they have the same kind of processor as the build.
RUN python -m daskgmm.compile
