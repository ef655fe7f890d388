"""A Numba type for a vector of 16 float32 values, which LLVM maps to the processor's SIMD registers.

Numba does not vectorize loops that are as short as a splat is wide. `Lanes` supports `+`, `-`, `*` and `/`, and a
scalar operand is broadcast to all lanes. The intrinsics can be called only from compiled code, which omits their first
parameter, the typing context.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
Lanes = Any  # For annotations.

_VECTOR_TYPE = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)


class _LanesType(types.Type):
    """The Numba type of a vector, whose LLVM type is `_VECTOR_TYPE`."""


_lanes_type = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR_TYPE))


@intrinsic
def load_lanes(_: Any, array: Any, row: Any) -> Any:
    """Load `array[row]`, where `array` is contiguous float32 of shape (rows, LANES). Bounds are not checked."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_row_address(context, builder, signature, values), align=4, typ=_VECTOR_TYPE)

    return _lanes_type(array, row), emit_ir


@intrinsic
def store_lanes(_: Any, array: Any, row: Any, value: Any) -> Any:
    """Store the vector or scalar `value` in `array[row]`, with the same requirements as `load_lanes`."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = _emit_vectors(context, builder, [value], values[2:])[0]
        builder.store(vector, _emit_row_address(context, builder, signature, values), align=4)

    return types.void(array, row, value), emit_ir


@intrinsic
def prefetch_row(_: Any, array: Any, row: Any) -> Any:
    """Prefetch the cache line at the start of `array[row]`, for any 2D `array`."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_emit_row_address(context, builder, signature, values), cgutils.voidptr_t)
        # The flags select a read, maximum temporal locality and the data cache.
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, row), emit_ir


@intrinsic
def select_where_less(_: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `left < right`, and `if_false` in the others."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = _emit_vectors(context, builder, signature.args, values)
        return builder.select(builder.fcmp_ordered("<", *vectors[:2]), *vectors[2:])

    return _lanes_type(left, right, if_true, if_false), emit_ir


@intrinsic
def is_any_less(_: Any, left: Any, right: Any) -> Any:
    """Return whether `left < right` in at least one lane."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_less = builder.fcmp_ordered("<", *_emit_vectors(context, builder, signature.args, values))
        return _emit_call(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), [is_less])

    return types.boolean(left, right), emit_ir


@intrinsic
def sum_lanes(_: Any, value: Any) -> Any:
    """Return the float32 sum of the lanes of `value`, added in an unspecified order."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = ir.FloatType()(-0.0)
        return _emit_call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType(), [zero, *values], ("fast",))

    return types.float32(value), emit_ir


@intrinsic
def broadcast_lanes(_: Any, value: Any) -> Any:
    """Return a vector with the scalar `value` in all lanes."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_vectors(context, builder, [value], values)[0]

    return _lanes_type(value), emit_ir


def _overload_operators(operators: tuple[Callable, ...], instruction: str) -> None:
    """Implement the binary `operators` by the LLVM `instruction` whenever either operand is a vector."""

    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = _emit_vectors(context, builder, signature.args, values)
            return getattr(builder, instruction)(*operands, flags=("fast",))

        return _lanes_type(left, right), emit_ir

    for function in operators:
        overload(function)(lambda a, b: (lambda a, b: apply_instruction(a, b)) if _lanes_type in (a, b) else None)


def _emit_vectors(context: Any, builder: Any, numba_types: Any, values: Any) -> list[Any]:
    """Return `values` as LLVM vectors, casting scalars to float32 and broadcasting them."""

    def emit_broadcast(scalar: Any) -> Any:
        vector = builder.insert_element(_VECTOR_TYPE(None), scalar, _INT32(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, LANES)(None))

    return [
        value if numba_type == _lanes_type else emit_broadcast(context.cast(builder, value, numba_type, types.float32))
        for numba_type, value in zip(numba_types, values, strict=True)
    ]


def _emit_row_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Return a vector pointer to `array[row, 0]`, where `values` starts with `array` and `row`."""
    array_type = signature.args[0]
    index = [context.cast(builder, values[1], signature.args[1], types.intp), context.get_constant(types.intp, 0)]
    array = context.make_array(array_type)(context, builder, values[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, _VECTOR_TYPE.as_pointer())


def _emit_call(builder: Any, name: str, return_type: Any, arguments: list[Any], flags: tuple[str, ...] = ()) -> Any:
    """Call the LLVM intrinsic `name` with the fast-math `flags`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments, fastmath=flags)


_overload_operators((operator.add, operator.iadd), "fadd")
_overload_operators((operator.sub, operator.isub), "fsub")
_overload_operators((operator.mul, operator.imul), "fmul")
_overload_operators((operator.truediv,), "fdiv")
