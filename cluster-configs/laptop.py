"""Start workers on this machine, run a script with the scheduler's address, and stop them.

Every user of a machine can reach its loopback. So the cluster talks only to holders of a key that
is made for this run, in a folder that no one else can read.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import dask
from distributed import LocalCluster, Security


def client_environment(security, folder):
    """Settings under which a script's plain `Client(address)` presents the key."""
    certificate, key = Path(folder, "cert.pem"), Path(folder, "key.pem")
    certificate.write_text(security.tls_client_cert)
    key.write_text(security.tls_client_key)
    return os.environ | {
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": str(certificate),
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": str(certificate),
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY": str(key),
    }


if __name__ == "__main__":
    security = Security.temporary()
    with (
        tempfile.TemporaryDirectory(dir=dask.config.get("temporary_directory")) as folder,
        dask.config.set(temporary_directory=folder),  # workers import from their scratch folders
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            memory_limit="2GB",  # each; cache_size="auto" stays within it
            host="127.0.0.1",
            protocol="tls",
            security=security,
            dashboard_address="127.0.0.1:8787",  # the default is every interface
        ) as cluster,
    ):
        command = [sys.executable, *sys.argv[1:], cluster.scheduler_address]
        script = subprocess.run(command, env=client_environment(security, folder))
    sys.exit(script.returncode)
