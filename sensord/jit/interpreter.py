"""Run kernels as plain Python with numba's semantics, for debuggers and coverage tools (`NUMBA_DISABLE_JIT=1`).

A kernel's own code object runs unchanged. Its arguments and globals are wrapped, so that integer arithmetic is 64 bits
wide and wraps around, stores truncate, float32 stays float32 only among its own type, division by zero does not raise,
and record fields are attributes. Unlike in compiled code, every index is bounds-checked.

Not emulated: a variable that is assigned several types keeps each value's own type, arithmetic on only literals and
`range` indices does not wrap, and `fastmath` reorders nothing. Floats can therefore differ in their last bits.
"""

import builtins
import math
import operator
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

_UINT64_MASK, _INT64_MIN = (1 << 64) - 1, -(1 << 63)


class Int64(int):
    """A signed integer of any width."""


class UInt64(int):
    """A 64-bit unsigned integer. A result is unsigned only if both operands are."""


class NarrowUInt(int):
    """An unsigned integer of under 64 bits. Results are `Int64` unless the other operand is `UInt64`."""


class Float64(float):
    """A float whose division by zero gives infinity or NaN."""


class Float32(float):
    """A float32. A result is rounded to float32 only if the other operand is a `Float32` or a bool."""

    def view(self, dtype: Any) -> Any:
        return wrap_value(np.float32(self).view(dtype))


def _to_int64(value: int) -> Int64:
    return Int64(int.__and__(int.__sub__(value, _INT64_MIN), _UINT64_MASK) + _INT64_MIN)


def _to_uint64(value: int) -> UInt64:
    return UInt64(int.__and__(value, _UINT64_MASK))


def _to_float32(value: float) -> Float32:
    return Float32(np.float32(value))


def _apply_operator(name: str, left: Any, right: Any) -> Any:
    """Return `operator.<name>(left, right)` with numba's result type."""
    if not isinstance(left, int | float) or not isinstance(right, int | float):
        if isinstance(left, np.generic) or isinstance(right, np.generic):
            return _apply_operator(name, wrap_value(left), wrap_value(right))
        return NotImplemented
    operand_types = {type(left), type(right)}
    if name == "truediv" or isinstance(left, float) or isinstance(right, float):
        result = getattr(operator, name)(np.float64(left), np.float64(right))
        return _to_float32(result) if operand_types <= {Float32, bool} else Float64(result)
    if name in ("lshift", "rshift"):
        right = int(right) & 63  # as on x86 and aarch64
        is_unsigned = type(left) is UInt64
    else:
        is_unsigned = UInt64 in operand_types and operand_types <= {UInt64, NarrowUInt}
    result = 0 if name in ("floordiv", "mod") and right == 0 else getattr(operator, name)(int(left), int(right))
    return _to_uint64(result) if is_unsigned else _to_int64(result)


def _define_binary_operator(number_type: type, name: str) -> None:
    method = name.rstrip("_")
    setattr(number_type, f"__{method}__", lambda self, other: _apply_operator(name, self, other))
    setattr(number_type, f"__r{method}__", lambda self, other: _apply_operator(name, other, self))


def _define_operators(number_type: Any) -> None:
    for name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_", "xor":
        _define_binary_operator(number_type, name)
    number_type.__array_ufunc__ = None  # a NumPy scalar on the left defers to the reflected method
    number_type.__divmod__ = lambda self, other: (self // other, self % other)
    number_type.__abs__ = lambda self: -self if self < 0 else self
    if issubclass(number_type, float):
        number_type.__neg__ = lambda self: number_type(-float(self))
    else:
        convert = _to_uint64 if number_type is UInt64 else _to_int64
        number_type.__neg__ = lambda self: convert(-int(self))
        number_type.__invert__ = lambda self: convert(~int(self))


for _number_type in Int64, UInt64, NarrowUInt, Float64, Float32:
    _define_operators(_number_type)


def cast_value(value: Any, dtype: Any) -> Any:
    """Convert `value` for a store as `dtype`. An integer is truncated to the width of `dtype`, as in C."""
    dtype = np.dtype(dtype).base
    if dtype.kind not in "iu" or not isinstance(value, int | float):
        return unwrap_value(value)
    if isinstance(value, float):
        value = int(value) if math.isfinite(value) else _INT64_MIN
    minimum = -(1 << 8 * dtype.itemsize - 1) if dtype.kind == "i" else 0
    return (int(value) - minimum) % (1 << 8 * dtype.itemsize) + minimum


class ArrayProxy:
    """A NumPy array whose elements are wrapped when read, and cast when written."""

    __slots__ = ("_target",)

    def __init__(self, target: Any) -> None:
        self._target = target

    def __len__(self) -> int:
        return len(self._target)

    def __iter__(self) -> Iterator[Any]:
        return map(wrap_value, self._target)

    def __getitem__(self, index: Any) -> Any:
        return wrap_value(self._target[_convert_index(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self._target[_convert_index(index)] = cast_value(value, self._target.dtype)

    def __getattr__(self, name: str) -> Any:
        if name in (self._target.dtype.names or ()):
            return wrap_value(self._target[name])
        attribute = getattr(self._target, name)
        return interpret_intrinsic(attribute) if callable(attribute) else wrap_value(attribute)

    def __repr__(self) -> str:
        return repr(self._target)


def _convert_index(index: Any) -> Any:
    """Convert bools to integers, since NumPy would take them for masks."""
    if isinstance(index, tuple):
        return tuple(map(_convert_index, index))
    return int(index) if isinstance(index, int) else index


class RecordProxy:
    """A reference to an element of a structured array, with its fields as attributes."""

    __slots__ = ("_target",)

    def __init__(self, target: np.void) -> None:
        object.__setattr__(self, "_target", target)

    def __getattr__(self, name: str) -> Any:
        if name not in self._target.dtype.fields:
            raise AttributeError(f"the record has no field {name!r}")
        return wrap_value(self._target[name])

    def __setattr__(self, name: str, value: Any) -> None:
        self._target[name] = cast_value(value, self._target.dtype[name])

    __getitem__, __setitem__ = __getattr__, __setattr__

    def __repr__(self) -> str:
        return f"Record({', '.join(f'{name}={self[name]!r}' for name in self._target.dtype.names)})"


_WRAPPERS: dict[type, Callable[[Any], Any]] = {
    int: lambda value: Int64(value) if value < -_INT64_MIN else UInt64(value),
    float: Float64,
    bytes: lambda value: ArrayProxy(np.frombuffer(value, np.uint8)),
    np.bool: bool,
    np.float32: Float32,
    np.float64: Float64,
    np.ndarray: ArrayProxy,
    np.void: RecordProxy,
    **dict.fromkeys((np.int8, np.int16, np.int32, np.int64, np.longlong), Int64),
    **dict.fromkeys((np.uint8, np.uint16, np.uint32), NarrowUInt),
    **dict.fromkeys((np.uint64, np.ulonglong), UInt64),
}


def _map_tuple(function: Callable[[Any], Any], items: tuple[Any, ...]) -> tuple[Any, ...]:
    return getattr(items, "_make", tuple)(map(function, items))


def wrap_value(value: Any) -> Any:
    """Return `value` as a kernel sees it."""
    if wrapper := _WRAPPERS.get(type(value)):
        return wrapper(value)
    return _map_tuple(wrap_value, value) if isinstance(value, tuple) else value


def unwrap_value(value: Any) -> Any:
    """Return `value` as Python sees it: the inverse of `wrap_value`."""
    if isinstance(value, ArrayProxy | RecordProxy):
        return value._target
    if isinstance(value, Int64 | UInt64 | NarrowUInt):
        return int(value)
    if isinstance(value, Float64 | Float32):
        return float(value)
    return _map_tuple(unwrap_value, value) if isinstance(value, tuple) else value


class _ScalarCast:
    """Replaces a NumPy scalar type. NumPy accepts it as a dtype through the attribute."""

    def __init__(self, scalar_type: type) -> None:
        self.dtype = np.dtype(scalar_type)

    def __call__(self, value: Any) -> Any:
        return wrap_value(self.dtype.type(cast_value(value, self.dtype)))


def _call_ufunc(ufunc: np.ufunc, *args: Any) -> Any:
    return wrap_value(ufunc(*(np.float32(arg) if type(arg) is Float32 else unwrap_value(arg) for arg in args)))


def _select_extreme(select: Callable[..., Any], *args: Any) -> Any:
    """Return `min` or `max` of `args` in their common type."""
    result = select(*args)
    if len(args) == 1 or len(set(map(type, args))) == 1:
        return wrap_value(result)
    return Float64(result) if any(isinstance(arg, float) for arg in args) else _to_int64(result)


class _ModuleProxy:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if self._module is math and isinstance(getattr(np, name, None), np.ufunc):
            value = getattr(np, name)  # `math` raises where compiled code returns infinity or NaN
        return _wrap_global(value)


def _wrap_global(value: Any) -> Any:
    if isinstance(value, ModuleType):
        return _ModuleProxy(value)
    if isinstance(value, np.ufunc):
        return partial(_call_ufunc, value)
    if isinstance(value, type) and issubclass(value, np.number):
        return _ScalarCast(value)
    return wrap_value(value)


_BUILTINS = vars(builtins) | {
    "int": lambda value: value if type(value) is UInt64 else Int64(cast_value(value, np.int64)),
    "float": lambda value: value if type(value) is Float32 else Float64(value),
    "min": partial(_select_extreme, min),
    "max": partial(_select_extreme, max),
}


def interpret_function(function: Any, is_kernel: bool) -> Any:
    """Return a replacement for the compiled `function`. As in numba, globals are frozen at the first call."""

    @cache
    def bind_globals() -> FunctionType:
        module_globals = function.__globals__
        used = {
            name: _wrap_global(module_globals[name]) for name in function.__code__.co_names if name in module_globals
        }
        namespace = module_globals | used | {"__builtins__": _BUILTINS}
        return FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)

    def call_helper(*args: Any, **keywords: Any) -> Any:
        wrapped_keywords = {name: wrap_value(value) for name, value in keywords.items()}
        return wrap_value(bind_globals()(*map(wrap_value, args), **wrapped_keywords))

    def call_kernel(*args: Any, **keywords: Any) -> Any:
        with np.errstate(all="ignore"):
            return unwrap_value(call_helper(*args, **keywords))

    replacement: Any = wraps(function)(call_kernel if is_kernel else call_helper)
    replacement.py_func = function
    return replacement


def interpret_intrinsic(fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function for kernels that calls `fallback` with plain Python and NumPy values."""
    return lambda *args: wrap_value(fallback(*map(unwrap_value, args)))
