"""The files in cluster-configs/ match their schemas, and their commands start a TLS cluster."""

import contextlib
import importlib.util
import json
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import dask
import jsonschema
import pytest
import yaml
from distributed import Client

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "cluster-configs"
PATIENCE = 120  # seconds; only a test that fails waits this long


def read(path):
    return yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def shipped(package, name):
    """A YAML file in an installed package, without importing the package."""
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} comes with the dev extra")
    return read(Path(spec.origin).parent / name)


def closed(schema):
    """The schema, but refusing keys that it does not name."""
    if not isinstance(schema, dict):
        return schema
    if "properties" in schema:
        named = {name: closed(each) for name, each in schema["properties"].items()}
        return {"additionalProperties": False} | schema | {"properties": named}
    return schema | {"items": closed(schema["items"])} if "items" in schema else schema


def commands(setup):
    """The scheduler's and the worker's arguments, and the address that the worker should use."""
    roles = "scheduler", "worker"
    if setup == "compose":
        services = read(CONFIGS / "compose.yaml")["services"]
        return *(shlex.split(services[role]["command"]) for role in roles), "tls://scheduler:8786"
    cluster = read(CONFIGS / "kubernetes.yaml")
    arguments = (cluster["spec"][role]["spec"]["containers"][0]["args"] for role in roles)
    return *arguments, f"tls://{cluster['metadata']['name']}-scheduler:8786"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy of cluster-configs/, with a key of its own."""
    copy = tmp_path_factory.mktemp("checkout") / CONFIGS.name
    shutil.copytree(CONFIGS, copy, ignore=shutil.ignore_patterns("tls"))
    subprocess.run([copy / "make-key.sh"], check=True, capture_output=True)
    return copy


@pytest.fixture
def start(folder, monkeypatch):
    """Work in the folder with dask.yaml, and start programs that end with the test."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("DASK_CONFIG", "dask.yaml")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    config = dask.config.merge(dask.config.config, read(folder / "dask.yaml"))
    with dask.config.set(distributed=config["distributed"]), contextlib.ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, start_new_session=True))
            stack.callback(os.killpg, process.pid, signal.SIGKILL)

        yield start


def test_dask_settings_match_their_schema():
    schema = closed(shipped("distributed", "distributed-schema.yaml"))
    validator, settings = jsonschema.Draft4Validator(schema), read(CONFIGS / "dask.yaml")
    validator.validate(settings)
    settings["distributed"]["comm"]["require-encrypton"] = True
    assert not validator.is_valid(settings)


def test_kubernetes_matches_the_operators_schema():
    crds = "operator/deployment/helm/dask-kubernetes-operator/crds"
    crd = shipped("dask_kubernetes", f"{crds}/daskcluster.yaml")["spec"]
    (version,), cluster = crd["versions"], read(CONFIGS / "kubernetes.yaml")
    assert cluster.pop("apiVersion") == f"{crd['group']}/{version['name']}"
    assert cluster.pop("kind") == crd["names"]["kind"]
    del cluster["metadata"]  # Kubernetes' own, which the operator's schema leaves out
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    validator.validate(cluster)
    cluster["spec"]["worker"]["spec"]["containers"][0]["volumeMount"] = []
    assert not validator.is_valid(cluster)


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose, no engine")
def test_compose_accepts_its_file(folder):
    command = ["docker-compose", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, cwd=folder))["services"]
    assert services.keys() == {"scheduler", "worker"}
    assert not any("ports" in service for service in services.values())


def test_the_image_is_sent_what_it_copies_and_no_more():
    lines = (CONFIGS / "Dockerfile").read_text().splitlines()
    copied = {name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]}
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert copied == {rule[1:] for rule in rules if rule.startswith("!")}
    assert all((ROOT / name).exists() for name in copied)


def test_other_users_cannot_reach_the_key(folder):
    assert (folder / "tls").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("setup", ["compose", "kubernetes"])
def test_container_commands(start, tmp_path, setup):
    scheduler, worker, service = commands(setup)
    for command in scheduler, worker:
        assert command[command.index("--dashboard-address") + 1].startswith("127.0.0.1:")

    file = tmp_path / "scheduler.json"
    start(*scheduler, "--host", "127.0.0.1", "--port", "0", "--scheduler-file", file)
    deadline = time.monotonic() + PATIENCE
    while not (file.exists() and file.read_text().endswith("}")):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    address = worker[worker.index(service)] = json.loads(file.read_text())["address"]
    start(*worker, "--host", "127.0.0.1")
    with Client(address) as client:
        client.wait_for_workers(1, PATIENCE)
        assert all(each.startswith("tls://") for each in [address, *client.nthreads()])
        assert client.submit(abs, -1).result(PATIENCE) == 1


def test_the_example_on_a_slurm_job_script(start):
    with runpy.run_path("slurm.py")["make_cluster"]("127.0.0.1") as cluster:
        assert cluster.scheduler_address.startswith("tls://")
        start("bash", "-c", cluster.job_script())
        example = [sys.executable, ROOT / "examples" / "cluster.py", cluster.scheduler_address]
        printed = subprocess.check_output(example, text=True, timeout=PATIENCE)
    assert "2,000,000 rows" in printed
    assert [float(line.split()[4]) for line in printed.splitlines()[-3:]] == [0.5, 0.3, 0.2]


LAPTOP_SCRIPT = """
import sys
from pathlib import Path

import dask
import pytest
from distributed import Client, Security

address = sys.argv[1]
key = Path(dask.config.get("distributed.comm.tls.client.key"))
assert key.parent.stat().st_mode & 0o077 == 0
with Client(address) as client:
    assert client.submit(abs, -1).result() == 1
    workers = client.scheduler_info()["workers"]
    for worker, details in workers.items():
        assert worker.startswith("tls://127.0.0.1:") and details["nanny"].startswith("tls://")
        assert Path(details["local_directory"]).is_relative_to(key.parent)
# The certificate is no secret. Trusting it is not enough: a client needs the key.
other = Security.temporary()
other.tls_ca_file = dask.config.get("distributed.comm.tls.ca-file")
plain = Security(require_encryption=False)
for target, security in (address, other), (address.replace("tls:", "tcp:"), plain):
    with pytest.raises(OSError):
        Client(target, security=security, timeout=1)
print(key)
"""


def test_the_laptops_cluster_serves_only_the_holder_of_its_key(tmp_path):
    (tmp_path / "script.py").write_text(LAPTOP_SCRIPT)
    command = [sys.executable, CONFIGS / "laptop.py", tmp_path / "script.py"]
    key = Path(subprocess.check_output(command, text=True, timeout=PATIENCE).strip())
    assert key.name == "key.pem"
    assert not key.parent.exists()
