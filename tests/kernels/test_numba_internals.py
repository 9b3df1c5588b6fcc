"""What the kernels assume of Numba beyond its public interface.

If a test here fails, Numba has changed: mend the module of `daskgmm._kernels` that it names.
"""

import inspect
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import numba
import numpy as np
import pytest
from numba import types
from numba.core import cgutils, codegen, lowering, typed_passes

import daskgmm
from daskgmm._kernels.compiled import compiler


def test_private_modules_are_imported_in_two_files():
    private = re.compile(r"\bnumba\.(core|cpython|np|misc|_[a-z])")
    files = Path(daskgmm.__file__).parent.rglob("*.py")
    users = {file.stem for file in files if private.search(file.read_text("utf-8"))}
    assert users == {"linking", "vectors"}


def test_linking_gives_a_block_no_machine_code_and_one_version_for_all_constants():
    double = compiler.block(lambda x: 2 * x)
    assert numba.njit(lambda: double(3) + double(4))() == 14
    (result,) = double.overloads.values()
    assert "define available_externally" in result.library.get_llvm_str()
    for name in "_optimize_functions", "_optimize_final_module":
        assert hasattr(codegen.JITCodeLibrary, name)


def test_linking_lowers_a_kernel_without_clearing_its_variables():
    assert "lowering_class" in vars(typed_passes.NativeLowering)
    assert list(inspect.signature(lowering.Lower.delvar).parameters) == ["self", "name"]
    halve = compiler.block(lambda x: x / 2)
    halve.compile((types.float64,))
    (steps,) = halve.get_metadata(halve.signatures[0])["pipeline_times"].values()
    assert any(name.endswith("daskgmm_lowering") for name in steps)


def test_vectors_find_the_address_of_an_item():
    parameters = inspect.signature(cgutils.get_item_pointer2).parameters
    assert list(parameters)[:7] == [
        "context",
        "builder",
        "data",
        "shape",
        "strides",
        "layout",
        "inds",
    ]
    assert parameters["wraparound"].default is False


@pytest.mark.parametrize("decorator", [compiler.block, compiler.inlined])
def test_compiler_options_leave_out_reference_counts_and_wrappers(decorator):
    same = decorator(lambda values: values)
    same.compile((compiler.written(1),))
    (result,) = same.overloads.values()
    assert not result.target_context.enable_nrt
    assert not re.search(r"define .*(7cpython|cfunc\.)", result.library.get_llvm_str())


def test_compiler_describes_a_named_tuple_as_numba_does():
    class Group(NamedTuple):
        values: Annotated[np.ndarray, compiler.written(1)]
        count: Annotated[int, types.intp]

    assert compiler.grouped(Group) == numba.typeof(Group(np.ones(2), 1))
    assert compiler.grouped(Group, ["values"]) == numba.typeof(Group(np.ones(2, "float32"), 1))


def test_cache_reads_the_settings_and_a_dispatchers_statistics():
    assert {"CPU_FEATURES", "CPU_NAME", "ENABLE_AVX", "OPT"} <= vars(numba.config).keys()
    dispatcher = numba.njit(lambda: 0)
    assert {"cache_path", "cache_misses"} <= set(dispatcher.stats._fields)
    assert callable(dispatcher.disable_compile)
