"""Spares Numba work that kernels do not need, which halves the time to compile them.

By default Numba optimises every function and turns it into machine code, and then does both again
in each of its callers. Building blocks are never called from Python, so only their unoptimised
LLVM code is needed. This file overrides private names. `test_numba_internals.py` watches them, and
without them a compilation would only be slower.
"""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm
from numba import config, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numba.core.untyped_passes import InlineClosureLikes


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Leaves all optimisation until the whole kernel has been linked."""
        module.data_layout = str(self.codegen.target_data)


class _BlockLibrary(_Library):
    def _optimize_final_module(self) -> None:
        """Keeps a copy for callers to link, and marks the original as needing no machine code."""
        module = self._final_module
        defined = [function for function in module.functions if not function.is_declaration]
        for function in defined:
            function.linkage = "linkonce_odr"
        self._shared_module = module.clone()
        for function in defined:
            function.linkage = "available_externally"


class _KernelLibrary(_Library):
    def _optimize_final_module(self) -> None:
        """The loops that matter are already unrolled and use vectors, so LLVM need not try."""
        options = llvm.create_pipeline_tuning_options(speed_level=min(int(config.OPT), 2))
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(self.codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _Lower(Lower):
    def delvar(self, name: str) -> None:
        """Kernels count no references, so a variable need not be cleared after its last use."""


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):
    _name = "daskgmm_lowering"
    lowering_class = _Lower


class KernelCompiler(Compiler):
    library: type[_Library] = _KernelLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self.library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (_Lowering if step is NativeLowering else step, text)
            for step, text in pipeline.passes
            if step is not InlineClosureLikes  # kernels have no closures
        ]
        pipeline.finalize()
        return [pipeline]


class BlockCompiler(KernelCompiler):
    library = _BlockLibrary


def by_plain_types(dispatcher: Any) -> Any:
    """Stops Numba from compiling a block once more for each constant that it is called with."""
    original = dispatcher.get_call_template

    def get_call_template(arguments: Any, keywords: Any) -> Any:
        return original(tuple(map(types.unliteral, arguments)), keywords)

    dispatcher.get_call_template = get_call_template
    return dispatcher
