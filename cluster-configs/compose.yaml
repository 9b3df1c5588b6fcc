# No port is published: clients run inside, with `docker compose exec`.
name: daskgmm

x-dask: &dask
  build: {context: .., dockerfile: cluster-configs/Dockerfile}
  init: true
  secrets:
    - {source: cert, target: /app/cluster-configs/tls/cert.pem}
    - {source: key, target: /app/cluster-configs/tls/key.pem}

services:
  scheduler:
    <<: *dask
    command: dask scheduler --protocol tls --port 8786 --dashboard-address 127.0.0.1:8787

  worker:
    <<: *dask
    command: >-
      dask worker tls://scheduler:8786 --nthreads 1 --memory-limit 2GB
      --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]
    restart: on-failure
    deploy:
      replicas: 2
      resources:
        limits: {memory: 2G}

secrets:
  cert: {file: tls/cert.pem}
  key: {file: tls/key.pem}
