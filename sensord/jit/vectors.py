"""Fixed-width SIMD vectors for compiled code: rows of C-ordered arrays, held in CPU registers.

LLVM does not keep short rows in registers across plain loops. Operations take vectors or scalars and apply to every
lane; `+`, `-` and `*` work on vectors of floats. Callers of an intrinsic omit its first parameter, `typing_context`.
"""

import operator
from collections.abc import Callable
from functools import partial, partialmethod
from itertools import permutations
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.datamodel import models

from sensord.jit.decorators import intrinsic

INT32 = ir.IntType(32)


class Vector(types.Type):
    """The numba type of `width` lanes of `element`."""

    def __init__(self, element: Any, width: int) -> None:
        super().__init__(f"vector({element}, {width})")
        self.element, self.width = element, width


@extending.register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.element).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.width))


class InterpretedVector:
    """A vector's value when the JIT is disabled."""

    def __init__(self, lanes: np.ndarray) -> None:
        self.lanes = lanes

    def _apply_operator(self, function: Callable[..., Any], other: Any) -> InterpretedVector:
        return compute_lanewise(function, self, other)

    __add__ = __radd__ = partialmethod(_apply_operator, operator.add)
    __mul__ = __rmul__ = partialmethod(_apply_operator, operator.mul)
    __sub__ = partialmethod(_apply_operator, operator.sub)
    __rsub__ = partialmethod(_apply_operator, lambda right, left: left - right)

    def __repr__(self) -> str:
        return f"Vector({self.lanes})"


def compute_lanewise(function: Callable[..., Any], *operands: Any) -> InterpretedVector:
    """Apply the NumPy `function` to `operands`, with scalars cast to the vectors' element type."""
    dtype = next(operand.lanes.dtype for operand in operands if isinstance(operand, InterpretedVector))
    arrays = (operand.lanes if isinstance(operand, InterpretedVector) else dtype.type(operand) for operand in operands)
    return InterpretedVector(function(*arrays).astype(dtype))


def emit_row_load(context: Any, builder: Any, signature: Any, args: Any, width: int) -> Any:
    """Emit a load of row `args[1]` of the array `args[0]`, whose last axis has `width` elements."""
    pointer, llvm_type = _get_row_pointer(context, builder, signature, args, width)
    return builder.load(pointer, align=2, typ=llvm_type)


def _get_row_pointer(context: Any, builder: Any, signature: Any, args: Any, width: int) -> tuple[Any, Any]:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    row = context.cast(builder, args[1], signature.args[1], types.intp)
    llvm_type = ir.VectorType(context.get_value_type(signature.args[0].dtype), width)
    return builder.bitcast(builder.gep(data, [builder.mul(row, row.type(width))]), llvm_type.as_pointer()), llvm_type


def broadcast_scalar(builder: Any, value: Any, width: int) -> Any:
    """Emit a vector with `value` in each of `width` lanes. A vector `value` is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, width)(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, width)(None))


def build_lanewise(emit: Callable[..., Any], *operands: Any, vector_type: Vector | None = None) -> Any:
    """Return the signature and code generator of an operation on vectors. Scalar `operands` are broadcast."""
    vector = vector_type or next(operand for operand in operands if isinstance(operand, Vector))

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(broadcast_scalar(builder, value, vector.width) for value in args))

    return vector(*(vector if isinstance(operand, Vector) else vector.element for operand in operands)), generate_code


def make_row_loader(width: int) -> Any:
    """Return the intrinsic `load_row(array, row)`, for arrays whose last axis has `width` elements."""

    @intrinsic(lambda array, row: InterpretedVector(array.reshape(-1, width)[row].copy()))
    def load_row(typing_context: Any, array: Any, row: Any) -> Any:
        return Vector(array.dtype, width)(array, row), partial(emit_row_load, width=width)

    return load_row


def make_broadcaster(dtype: type, width: int) -> Any:
    """Return the intrinsic `broadcast_value(value)`, which fills `width` lanes of the NumPy type `dtype`."""
    vector_type = Vector(numba.from_dtype(np.dtype(dtype)), width)

    @intrinsic(lambda value: InterpretedVector(np.full(width, value, dtype)))
    def broadcast_value(typing_context: Any, value: Any) -> Any:
        return build_lanewise(lambda builder, vector: vector, value, vector_type=vector_type)

    return broadcast_value


def _store_lanes(array: np.ndarray, row: int, vector: InterpretedVector) -> None:
    array.reshape(-1, len(vector.lanes), copy=False)[row] = vector.lanes


@intrinsic(_store_lanes)
def store_row(typing_context: Any, array: Any, row: Any, vector: Any) -> Any:
    """Write `vector` to `row` of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _get_row_pointer(context, builder, signature, args, vector.width)[0], align=2)

    return types.void(array, row, Vector(array.dtype, vector.width)), generate_code


def call_llvm(builder: Any, name: str, *vectors: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`, whose arguments and result have one float vector type."""
    llvm_type = vectors[0].type
    function_type = ir.FunctionType(llvm_type, [llvm_type] * len(vectors))
    overload = f"{name}.v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, overload), vectors)


@intrinsic(partial(compute_lanewise, lambda left, right, addend: left.astype(np.float64) * right + addend))
def multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return `left * right + addend`, fused where the CPU can."""
    return build_lanewise(lambda builder, *vectors: call_llvm(builder, "llvm.fmuladd", *vectors), left, right, addend)


@intrinsic(partial(compute_lanewise, lambda left, right, then, otherwise: np.where(left > right, then, otherwise)))
def select_if_greater(typing_context: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Return `then` in the lanes where `left > right`, and `otherwise` in the rest."""

    def emit_select(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", left, right), then, otherwise)

    return build_lanewise(emit_select, left, right, then, otherwise)


def _make_reduction(ufunc: np.ufunc, emit: Callable[..., Any]) -> Any:
    """Return an intrinsic that folds a vector's halves with `emit`, or `ufunc`. The width must be a power of two."""

    def fold_halves(vector: InterpretedVector) -> Any:
        lanes = vector.lanes
        while half := len(lanes) // 2:
            lanes = ufunc(lanes[:half], lanes[half:])
        return lanes[0]

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = args[0]
        while half := lanes.type.count // 2:
            lower = extract_subvector(builder, lanes, lanes, 0, half)
            upper = extract_subvector(builder, lanes, lanes, half, half)
            lanes = emit(builder, lower, upper)
        return builder.extract_element(lanes, INT32(0))

    @intrinsic(fold_halves)
    def reduce_lanes(typing_context: Any, vector: Any) -> Any:
        return vector.element(vector), generate_code

    return reduce_lanes


def _emit_extreme(comparison: str, builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)


sum_lanes = _make_reduction(np.add, ir.IRBuilder.fadd)
min_lanes = _make_reduction(np.minimum, partial(_emit_extreme, "<"))
max_lanes = _make_reduction(np.maximum, partial(_emit_extreme, ">"))


def extract_subvector(builder: Any, first: Any, second: Any, start: int, size: int) -> Any:
    """Emit lanes `start` to `start + size` of the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, size)(list(range(start, start + size))))


def _register_operator(operation: Any, instruction: str) -> None:
    """Compile the Python `operation` to the LLVM `instruction` when an operand is a vector."""

    def infer_type(left: Any, right: Any) -> Any:
        vector_types = {operand for operand in (left, right) if isinstance(operand, Vector)}
        return vector_types.pop() if len(vector_types) == 1 else None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type, values = signature.return_type, []
        for value, value_type in zip(args, signature.args, strict=True):
            if value_type != vector_type:
                value = context.cast(builder, value, value_type, vector_type.element)
            values.append(broadcast_scalar(builder, value, vector_type.width))
        return getattr(builder, instruction)(*values)

    extending.type_callable(operation)(lambda context: infer_type)
    for operands in (Vector, Vector), *permutations((Vector, types.Number)):
        extending.lower_builtin(operation, *operands)(generate_code)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
