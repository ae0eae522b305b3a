"""Compile a `jit_helper` to LLVM IR only, and link it into each kernel as a private function.

numba optimizes each function together with all its callees, and emits their machine code, so a helper would be compiled
again at every level of the call tree. Only the kernel's copy is ever executed.
"""

from typing import Any

from llvmlite import binding
from numba.core import codegen, compiler


class _CodegenProxy:
    """A code generator that does not bind a function's environment, since a helper has no address to store it at."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def set_env(self, name: str, environment: Any) -> None:
        pass


class _HelperLibrary(codegen.JITCodeLibrary):
    @property
    def codegen(self) -> Any:
        return _CodegenProxy(self._codegen)

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class HelperCompiler(compiler.Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _library: Any, *arguments: Any) -> None:
        super().__init__(typing_context, target_context, _HelperLibrary(target_context.codegen(), "helper"), *arguments)


class _KernelLibrary(codegen.JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        """Give the helpers internal linkage, so that LLVM may drop unused arguments: numba passes 7 for each array."""
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = binding.Linkage.internal
        super()._optimize_final_module()


class KernelCompiler(compiler.Compiler):
    def __init__(self, typing_context: Any, target_context: Any, _library: Any, *arguments: Any) -> None:
        library = _KernelLibrary(target_context.codegen(), "kernel")
        library.enable_object_caching()
        super().__init__(typing_context, target_context, library, *arguments)
