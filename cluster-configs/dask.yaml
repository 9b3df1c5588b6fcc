# Whoever reaches a Dask scheduler or worker can run code on it. With this file they talk only to
# holders of the key from make-key.sh. Paths are relative to this folder, so start Dask here.
distributed:
  comm:
    default-scheme: tls
    require-encryption: true
    tls:
      ca-file: tls/cert.pem
      scheduler: {cert: tls/cert.pem, key: tls/key.pem}
      worker: {cert: tls/cert.pem, key: tls/key.pem}
      client: {cert: tls/cert.pem, key: tls/key.pem}
