"""Shorter numba pipelines, which reduce the time of a first call.

By default numba optimises each helper twice and generates machine code for it, and repeats both
for every caller. Here a helper is only simplified, and the kernel that inlines it is optimised.
"""

import gc
import logging
from functools import cache
from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

#: Passes for closures, context managers, array expressions and literals, which no kernel uses.
SKIPPED_PASSES = (
    "InlineClosureLikes",
    "WithLifting",
    "NopythonRewrites",
    "MakeFunctionToJitFunction",
    "InlineInlinables",
    "FindLiterallyCalls",
    "LiteralUnroll",
    "LiteralPropagationSubPipelinePass",
    "RewriteDynamicRaises",
)


class _KernelLibrary(JITCodeLibrary):
    """Runs LLVM's full pipeline once, without numba's two preliminary ones."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        manager = self._codegen._module_pass_manager()
        if isinstance(manager, tuple):
            manager[0].run(self._final_module, manager[1])
        else:  # Earlier numba releases use LLVM's legacy pass manager, which needs no builder.
            manager.run(self._final_module)


class _HelperLibrary(JITCodeLibrary):
    """Holds LLVM IR only."""

    @property
    def codegen(self) -> Any:
        """numba would store an environment in the machine code, which inlined code never reads."""
        return SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class HelperCompiler(Compiler):
    """Compiles a function that only other compiled functions can call."""

    library_class: type = _HelperLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self.library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes = [p for p in pipeline.passes if p[0].__name__ not in SKIPPED_PASSES]
            pipeline.finalize()
        return pipelines


class KernelCompiler(HelperCompiler):
    """Also logs why the first call is slow. A cached kernel never reaches the compiler."""

    library_class = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        _log_compilation()
        was_enabled = gc.isenabled()
        gc.disable()  # numba allocates many objects, and each collection scans the whole heap.
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


@cache
def _log_compilation() -> None:
    logging.getLogger("tvarray").info("Compiling kernels for this processor, once.")
