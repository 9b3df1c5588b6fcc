apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: daskgmm
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &unprivileged {runAsNonRoot: true}
      volumes: &key
        - {name: tls, secret: {secretName: daskgmm-tls}}
      containers:
        - name: scheduler
          image: &image registry.example.com/daskgmm:0.4.0 # yours, from the Dockerfile
          args: [dask, scheduler, --protocol, tls, --port, "8786",
                 --dashboard-address, "127.0.0.1:8787"]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
          volumeMounts: &mount
            - {name: tls, mountPath: /app/cluster-configs/tls, readOnly: true}
          resources:
            requests: {cpu: "1", memory: 2Gi}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: daskgmm
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      securityContext: *unprivileged
      volumes: *key
      containers:
        - name: worker
          image: *image
          # The address that the operator would supply is tcp://, which dask.yaml refuses.
          args: [dask, worker, "tls://daskgmm-scheduler:8786", --name, $(DASK_WORKER_NAME),
                 --nthreads, "2", --memory-limit, 4GiB, --dashboard-address, "127.0.0.1:0"]
          volumeMounts: *mount
          resources:
            limits: {cpu: "2", memory: 4Gi}
