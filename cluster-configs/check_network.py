"""Fit over TLS on separate hosts, cut one worker's link in mid-fit, and compare with a local fit.

The hosts are network namespaces that reach only each other, and run compose.yaml's commands.
This needs Linux, root, iproute2 and openssl, and leaves nothing behind.
"""

import contextlib
import io
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask
import numpy as np
import yaml
from distributed import Client

from daskgmm import GaussianMixture

HERE = Path(__file__).resolve().parent
HOSTS = {"scheduler": "10.77.0.1", "a": "10.77.0.2", "b": "10.77.0.3", "client": "10.77.0.4"}
CUT_AFTER = 3  # passes


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def add_namespace(stack, name):
    def delete():
        found = subprocess.run(["ip", "netns", "pids", name], capture_output=True, check=True)
        for pid in found.stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        ip(f"netns delete {name}")

    ip(f"netns add {name}")
    stack.callback(delete)


def run_hosts():
    net = f"daskgmm{os.getpid()}"
    services = yaml.safe_load((HERE / "compose.yaml").read_text())["services"]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for name in "dask.yaml", "make-key.sh":
            shutil.copy(HERE / name, folder)
        subprocess.run(["bash", "make-key.sh"], cwd=folder, check=True, capture_output=True)

        add_namespace(stack, net)
        ip(f"-n {net} link add switch up type bridge")
        for host, address in HOSTS.items():
            add_namespace(stack, f"{net}-{host}")
            ip(f"-n {net} link add to-{host} type veth peer name eth0 netns {net}-{host}")
            ip(f"-n {net} link set to-{host} master switch up")
            for step in f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up":
                ip(f"-n {net}-{host} {step}")

        def start(host, *command):
            return subprocess.Popen(
                ["ip", "netns", "exec", f"{net}-{host}", *command],
                cwd=folder,
                env=os.environ | {"DASK_CONFIG": "dask.yaml", "TMPDIR": folder},
            )

        start("scheduler", *shlex.split(services["scheduler"]["command"]))
        worker = services["worker"]["command"].replace("//scheduler", f"//{HOSTS['scheduler']}")
        for host in "a", "b":
            start(host, *shlex.split(worker), "--name", host)
        return start("client", sys.executable, HERE / Path(__file__).name, net).wait(600)


def compare_fits(net):
    rows = runpy.run_path(HERE.parent / "examples" / "cluster.py")["make_rows"]()

    def fit(**options):  # plain EM from a poor start takes many passes
        start = {"means_init": np.eye(3), "accelerate": False, "tol": 1e-3, "random_state": 0}
        began = time.monotonic()
        model = GaussianMixture(3, **start, **options).fit(rows)
        print(f"{model.n_passes_} passes in {time.monotonic() - began:.0f} s", file=sys.stderr)
        return np.r_[model.weights_, model.means_.ravel(), model.covariances_.ravel()]

    class Cutter(io.StringIO):
        """Reads the lines that a verbose fit prints."""

        def write(self, text):
            if text.startswith(f"pass {CUT_AFTER}:"):
                assert all(client.has_what().values()), "Each worker should hold blocks."
                ip(f"-n {net} link set to-b down")

    with dask.config.set(scheduler="threads"):
        local = fit()
    with Client(f"tls://{HOSTS['scheduler']}:8786") as client:
        client.wait_for_workers(2, timeout=60)
        np.testing.assert_array_equal(fit(), local)
        print("Two workers over TLS give the local model.", flush=True)

        with contextlib.redirect_stdout(Cutter()):
            np.testing.assert_array_equal(fit(verbose=2, verbose_interval=1), local)
        assert [w["name"] for w in client.scheduler_info()["workers"].values()] == ["a"]
        print("So does a fit that loses the link to one of them.", flush=True)


if __name__ == "__main__":
    sys.exit(compare_fits(sys.argv[1]) if sys.argv[1:] else run_hosts())
