"""Start workers as SLURM jobs, run a script with the scheduler's address, and cancel the jobs."""

import shlex
import socket
import subprocess
import sys

from dask_jobqueue import SLURMCluster
from distributed import Security


def make_cluster(host):
    return SLURMCluster(
        cores=1,  # for each job
        memory="2GB",
        processes=1,
        walltime="00:30:00",
        security=Security(require_encryption=True),  # refuses to start without dask.yaml
        scheduler_options={"host": host, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
        job_extra_directives=["--output=slurm-%j.log"],
        # The first job on each kind of node compiles the kernels, and later ones find them cached.
        job_script_prologue=[shlex.join([sys.executable, "-m", "daskgmm.compile"])],
    )


if __name__ == "__main__":
    with make_cluster(socket.gethostname()) as cluster:
        print("Dashboard:", cluster.dashboard_link, flush=True)
        cluster.scale(jobs=2)
        script = subprocess.run([sys.executable, *sys.argv[1:], cluster.scheduler_address])
    sys.exit(script.returncode)
