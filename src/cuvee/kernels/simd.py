"""SIMD vectors of eight floats inside kernels, through LLVM's portable vector type.

Vectors support `+`, `-`, `*` and `/` with each other, and a multiplication followed by an addition is fused. An offset
counts floats from the start of a C-contiguous array, whatever its shape.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from cuvee.arrays import LANES, Floats
from cuvee.kernels.jit import inline

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT = ir.IntType(32)
_FLAGS = ("contract", "reassoc", "nsz")


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


_vector = _VectorType()
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOATS))


def _is_float32_array(array: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any, element_type: Any = _FLOATS) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]], inbounds=True), element_type.as_pointer())


def _emit_call(builder: Any, name: str, result: Any, arguments: list[Any], flags: tuple[str, ...] = ()) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments, fastmath=flags)


def _emit_broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))


@_intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, arguments), align=4)

    return (_vector(array, types.intp), emit) if _is_float32_array(array) else None


@_intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_address(context, builder, signature, arguments), align=4)

    return (types.void(array, types.intp, _vector), emit) if _is_float32_array(array) else None


@_intrinsic
def splat(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return _vector(types.float32), lambda context, builder, signature, arguments: _emit_broadcast(builder, arguments[0])


@_intrinsic
def load_splat(_: Any, array: Any, offset: Any) -> Any:
    """Return a vector with the float at `offset` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(
            builder, builder.load(_emit_address(context, builder, signature, arguments, ir.FloatType()))
        )

    return (_vector(array, types.intp), emit) if _is_float32_array(array) else None


@_intrinsic
def total(_: Any, value: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return _emit_call(builder, name, ir.FloatType(), [ir.FloatType()(0), arguments[0]], _FLAGS)

    return types.float32(_vector), emit


@_intrinsic
def any_above(_: Any, value: Any, limit: Any) -> Any:
    """Return whether any lane of `value` is greater than the same lane of `limit`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = builder.bitcast(builder.fcmp_ordered(">", *arguments), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", lanes, lanes.type(0))

    return types.boolean(_vector, _vector), emit


@_intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the larger value in each lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return _vector(_vector, _vector), emit


@_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Request the cache line at `offset` before it is used. An offset out of bounds is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments, ir.IntType(8))
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT(0), _INT(3), _INT(1)])

    return types.void(array, types.intp), emit


def _define_operator(python_operator: Any, instruction: str) -> None:
    @_intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=("contract",))

        return _vector(_vector, _vector), emit

    def select_implementation(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if left == right == _vector else None

    overload(python_operator, strict=False)(select_implementation)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


@inline
def dot(left: Floats, left_offset: int, right: Floats, right_offset: int, width: int) -> float:
    products = splat(0)
    for lane in range(0, width, LANES):
        products += load(left, left_offset + lane) * load(right, right_offset + lane)
    return total(products)


@inline
def add_scaled(
    target: Floats, target_offset: int, source: Floats, source_offset: int, scale: float, width: int
) -> None:
    scales = splat(scale)
    for lane in range(0, width, LANES):
        store(
            target,
            target_offset + lane,
            load(target, target_offset + lane) + scales * load(source, source_offset + lane),
        )
