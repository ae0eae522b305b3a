"""The decorators for kernels, their helpers and intrinsics."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numba
import numpy as np
from numba import extending
from numba.core import registry, types
from numba.np import numpy_support

from sensord.jit.cache import KernelCache
from sensord.jit.helpers import HelperCompiler, KernelCompiler
lazy from sensord.jit.interpreter import interpret_function, interpret_intrinsic

Record = Any  # one element of a structured array, whose fields compiled code reads as attributes
Array = Any  # a NumPy array inside compiled code

IS_JIT_DISABLED = bool(numba.config.DISABLE_JIT)  # type: ignore[attr-defined]
_DEFAULT_OPTIONS = {"nopython": True, "no_cfunc_wrapper": True, "error_model": "numpy", "_nrt": False}


@cache
def _get_array_type(dtype: np.dtype, _is_aligned: bool, ndim: int, layout: Any, is_writable: bool) -> Any:
    """Cached, since converting a structured `dtype` takes milliseconds. Equal dtypes may differ in `_is_aligned`."""
    return types.Array(numpy_support.from_dtype(dtype), ndim, layout, readonly=not is_writable)


class _Dispatcher(registry.CPUDispatcher):
    is_kernel = False

    def typeof_pyval(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            layout = numpy_support.map_layout(value)
            return _get_array_type(value.dtype, value.dtype.isalignedstruct, value.ndim, layout, value.flags.writeable)
        if not isinstance(value, tuple):
            return super().typeof_pyval(value)
        tuple_type = types.BaseTuple.from_types([*map(self.typeof_pyval, value)], type(value))
        self._types_active_call.add(tuple_type)  # type: ignore[attr-defined]  # numba interns types weakly
        return tuple_type

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Compile a callee once per signature, not once per literal argument value."""
        if self.is_kernel:
            raise TypeError(f"{self} is a @kernel; compiled code can call only @jit_helper functions")
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


def _create_dispatcher(function: Any, pipeline_class: type, **options: Any) -> Any:
    return _Dispatcher(function, locals={}, targetoptions=_DEFAULT_OPTIONS | options, pipeline_class=pipeline_class)


class _LazyHelper:
    """A helper's dispatcher, created when the compiler first needs it. With a warm cache, it never does."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self.py_func, self._options = function, options

    @cached_property
    def _dispatcher(self) -> Any:
        return _create_dispatcher(self.py_func, HelperCompiler, no_cpython_wrapper=True, **self._options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dispatcher, name)


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile `function` on its first call from Python, with numba's `options`, and cache the machine code."""
    if function is None:
        return partial(kernel, **options)
    if IS_JIT_DISABLED:
        return interpret_function(function, is_kernel=True)
    dispatcher = _create_dispatcher(function, KernelCompiler, nogil=True, **options)
    dispatcher._cache = KernelCache(function)
    dispatcher.is_kernel = True
    return dispatcher


def jit_helper(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile `function` into the kernels that call it. Python can call only its `py_func`."""
    if function is None:
        return partial(jit_helper, **options)
    if IS_JIT_DISABLED:
        return interpret_function(function, is_kernel=False)
    return _LazyHelper(function, options)


def intrinsic(fallback: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Register a numba intrinsic. `fallback` computes the same result in Python when the JIT is disabled."""
    if IS_JIT_DISABLED:
        return lambda definition: interpret_intrinsic(fallback)
    return extending.intrinsic
