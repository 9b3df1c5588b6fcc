"""Start workers on this machine, run a script with the scheduler's address, and stop them."""

import subprocess
import sys

from distributed import LocalCluster

if __name__ == "__main__":
    with LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        memory_limit="2GB",  # each; cache_size="auto" stays within it
        host="127.0.0.1",
        dashboard_address="127.0.0.1:8787",  # the default is every interface
    ) as cluster:
        script = subprocess.run([sys.executable, *sys.argv[1:], cluster.scheduler_address])
    sys.exit(script.returncode)
