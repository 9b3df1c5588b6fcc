"""The cache of machine code, on an installed copy of the compiler with one small kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from daskgmm._kernels import compiled

ENTRY = """
from numba import types
from daskgmm._kernels.compiled.callee import factor
from daskgmm._kernels.compiled.compiler import kernel

@kernel(types.intp)
def scale(x):
    return x * factor()
"""
CALLEE = """
from daskgmm._kernels.compiled.compiler import block

@block
def factor():
    return {}
"""
PROGRAM = """
from numba.core import event
from daskgmm._kernels.compiled.entry import scale
with event.install_recorder("numba:compile") as recorder:
    print(scale(1), "compiled" if recorder.buffer else "loaded")
"""
SOURCES = Path(compiled.__file__).parent


class Installed:
    def __init__(self, root):
        self.root, self.folder = root, root / "daskgmm" / "_kernels" / "compiled"
        self.folder.mkdir(parents=True)
        for package in self.folder, *self.folder.parents[:2]:
            (package / "__init__.py").touch()
        for name in "cache.py", "compiler.py", "linking.py":
            shutil.copy(SOURCES / name, self.folder)
        (self.folder / "entry.py").write_text(ENTRY)
        self.release(2)

    def release(self, factor):
        (self.folder / "callee.py").write_text(CALLEE.format(factor))

    def run(self, first="", **settings):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
        environment |= {"PYTHONPATH": str(self.root), **settings}
        command = [sys.executable, "-B", "-c", first + PROGRAM]
        done = subprocess.run(command, cwd=self.root, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    def files(self, pattern="*"):
        return list((self.folder / "__pycache__").glob(pattern))


@pytest.fixture
def installed(tmp_path):
    return Installed(tmp_path)


def test_an_upgrade_runs_the_new_code_and_removes_the_old(installed):
    assert installed.run() == "2 compiled"
    old = installed.files()
    installed.release(3)
    assert installed.run() == "3 compiled"
    assert old and not any(file.exists() for file in old)


def test_loading_leaves_the_compiler_alone(installed):
    report = "import atexit, sys; atexit.register(lambda: print('numba.np.linalg' in sys.modules))"
    assert installed.run(report).split() == ["2", "compiled", "True"]
    assert installed.run(report).split() == ["2", "loaded", "False"]


def test_compiling_leaves_the_garbage_collector_as_it_was(installed):
    report = "import atexit, gc; atexit.register(lambda: print(gc.isenabled()));"
    assert installed.run(report).split() == ["2", "compiled", "True"]
    assert installed.run(report + "gc.disable()").split() == ["2", "loaded", "False"]


def test_processors_share_a_folder_but_no_file(installed):
    assert installed.run() == "2 compiled"
    assert installed.run(NUMBA_CPU_NAME="generic") == "2 compiled"
    assert len(installed.files("*.nbi")) == 2
    assert installed.run() == "2 loaded"


def test_damage_costs_one_compile(installed):
    installed.run()
    (code,) = installed.files("*.nbc")
    sound = code.read_bytes()
    code.write_bytes(sound[:500] + bytes(1000) + sound[1500:])  # still a valid pickle
    assert installed.run() == "2 compiled"
    installed.files("*.nbi")[0].write_bytes(b"")
    assert installed.run() == "2 compiled"
    assert installed.run() == "2 loaded"


def test_a_full_disk_costs_a_compile(installed):
    pytest.importorskip("resource")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    assert installed.run(limit) == "2 compiled"
    assert not installed.files("*.nbc")
