"""A SIMD vector type for numba.

LLVM's loop vectoriser cannot vectorise in-place stencils or keep a correlation tile in registers,
so the kernels use explicit vectors. These support ``+ - * /`` with each other and with scalars,
which are cast to the vector's precision.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
#: The vector width of numba's target processor, which NUMBA_CPU_FEATURES can override.
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES.split(",") else 32
_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lane_count = dtype, 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype} x {self.lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


def _broadcast_scalar(builder: Any, value: Any, lane_count: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lane_count), None)
    first = builder.insert_element(empty, value, _INT32(0))
    return builder.shuffle_vector(
        first, empty, ir.Constant(ir.VectorType(_INT32, lane_count), None)
    )


def _call_intrinsic(
    builder: Any, name: str, vector: Any, return_type: Any, *args: Any, **flags: Any
) -> Any:
    """Call the LLVM intrinsic `name`, where ``{}`` stands for the type `vector`."""
    name = name.format(f"v{vector.count}{vector.element.intrinsic_name}")
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, args, **flags)


def _register_elementwise(function: Any, arity: int, emit_ir: Callable[..., Any]) -> None:
    """Overload `function` for vectors, or a mix of vectors and scalars, with `emit_ir`."""

    def find_vector_type(*args: Any) -> Vector | None:
        return next((arg for arg in args if isinstance(arg, Vector)), None)

    typers = {1: lambda a: find_vector_type(a), 2: lambda a, b: find_vector_type(a, b)}
    type_callable(function)(
        lambda _: typers.get(arity, lambda a, b, c, d: find_vector_type(a, b, c, d))
    )

    def emit_operation(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.return_type
        return emit_ir(
            builder,
            *(
                arg
                if value_type == vector
                else _broadcast_scalar(
                    builder, context.cast(builder, arg, value_type, vector.dtype), vector.lane_count
                )
                for arg, value_type in zip(args, signature.args, strict=True)
            ),
        )

    lower_builtin(function, Vector, *[types.Any] * (arity - 1))(emit_operation)
    if arity == 2:
        lower_builtin(function, types.Number, Vector)(emit_operation)


def _make_binary_emitter(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract", "nsz"))


def _make_unary_emitter(name: str, **flags: Any) -> Callable[..., Any]:
    return lambda builder, a: _call_intrinsic(builder, name + ".{}", a.type, a.type, a, **flags)


def _emit_select(builder: Any, a: Any, b: Any, above: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), above, otherwise)


def _emit_rsqrt(builder: Any, a: Any) -> Any:
    # These flags allow the hardware estimate plus one Newton step, accurate to a few ulp.
    flags = ("arcp", "afn", "contract", "ninf", "nsz")
    one = ir.Constant(a.type, [1.0] * a.type.count)
    return builder.fdiv(one, _make_unary_emitter("sqrt", fastmath=flags)(builder, a), flags=flags)


def select_greater(a: Any, b: Any, above: Any, otherwise: Any) -> Any:
    """Return ``above if a > b else otherwise`` in each lane. For compiled code only."""


def estimate_rsqrt(a: Any) -> Any:
    """Return ``1 / √a`` in each lane, for normal, positive `a`. For compiled code only."""


_register_elementwise(operator.add, 2, _make_binary_emitter("fadd"))
_register_elementwise(operator.iadd, 2, _make_binary_emitter("fadd"))
_register_elementwise(operator.sub, 2, _make_binary_emitter("fsub"))
_register_elementwise(operator.mul, 2, _make_binary_emitter("fmul"))
_register_elementwise(operator.truediv, 2, _make_binary_emitter("fdiv"))
_register_elementwise(abs, 1, _make_unary_emitter("fabs"))
_register_elementwise(math.sqrt, 1, _make_unary_emitter("sqrt"))
_register_elementwise(estimate_rsqrt, 1, _emit_rsqrt)
_register_elementwise(select_greater, 4, _emit_select)


def _emit_address(builder: Any, args: Any, value_type: Any) -> Any:
    return builder.bitcast(builder.gep(args[0], [args[1]]), value_type.as_pointer())


def _emit_lane_mask(builder: Any, first: Any, stop: Any, lane_count: int) -> Any:
    """Return the mask of lanes `first` to `stop`. Constant limits are folded."""
    index = ir.Constant(ir.VectorType(_INT32, lane_count), list(range(lane_count)))
    first, stop = (
        _broadcast_scalar(builder, builder.trunc(limit, _INT32), lane_count)
        for limit in (first, stop)
    )
    return builder.and_(
        builder.icmp_signed(">=", index, first), builder.icmp_signed("<", index, stop)
    )


@intrinsic
def load_lanes(_: Any, pointer: Any, index: Any, first: Any, stop: Any) -> Any:
    """Read lanes `first` to `stop` of the vector at ``pointer[index]``. The others are zero."""
    vector = Vector(pointer.dtype)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value_type = context.get_value_type(vector)
        address = _emit_address(builder, args, value_type)
        mask = _emit_lane_mask(builder, args[2], args[3], vector.lane_count)
        return _call_intrinsic(
            builder,
            "masked.load.{}.p0",
            value_type,
            value_type,
            address,
            _INT32(4),
            mask,
            value_type(None),
        )

    return vector(pointer, types.intp, types.intp, types.intp), emit_ir


@intrinsic
def store_first(_: Any, pointer: Any, index: Any, value: Any, count: Any) -> Any:
    """Write the first `count` lanes of `value` to the vector at ``pointer[index]``."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector, stop = args[2], args[3]
        address = _emit_address(builder, args, vector.type)
        # A masked store is twenty times slower on some CPUs, even if every lane is enabled.
        is_full = builder.icmp_signed(">=", stop, stop.type(value.lane_count))
        with builder.if_else(is_full, likely=True) as (if_full, otherwise):
            with if_full:
                builder.store(vector, address, align=4)
            with otherwise:
                mask = _emit_lane_mask(builder, stop.type(0), stop, value.lane_count)
                operands = vector, address, _INT32(4), mask
                _call_intrinsic(
                    builder, "masked.store.{}.p0", vector.type, ir.VoidType(), *operands
                )

    return types.void(pointer, types.intp, value, types.intp), emit_ir


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value_type = args[0].type
        start, name = value_type.element(0), "vector.reduce.fadd.{}"
        return _call_intrinsic(
            builder, name, value_type, value_type.element, start, args[0], fastmath=("reassoc",)
        )

    return vector.dtype(vector), emit_ir


@intrinsic
def make_zero(_: Any, pointer: Any) -> Any:
    """Return a vector of zeros with the precision of `pointer`."""
    vector = Vector(pointer.dtype)
    return vector(pointer), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def count_lanes(_: Any, pointer: Any) -> Any:
    """Return the number of elements of `pointer` in one vector."""
    count = Vector(pointer.dtype).lane_count
    return types.intp(pointer), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def load_vector(_: Any, pointer: Any, index: Any) -> Any:
    vector = Vector(pointer.dtype)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_address(builder, args, context.get_value_type(vector))
        return builder.load(address, align=4)

    return vector(pointer, types.intp), emit_ir


@intrinsic
def store_vector(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_address(builder, args, args[2].type), align=4)

    return types.void(pointer, types.intp, value), emit_ir


@intrinsic
def get_pointer(_: Any, array: Any, index: Any) -> Any:
    """Return a pointer to the flat `index` of a contiguous array."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])

    return types.CPointer(array.dtype)(array, types.intp), emit_ir


@intrinsic
def advance_pointer(_: Any, pointer: Any, count: Any) -> Any:
    """Return `pointer` advanced by `count` elements."""
    return pointer(pointer, types.intp), lambda _, builder, __, args: builder.gep(args[0], args[1:])


@intrinsic
def allocate_registers(_: Any, pointer: Any, rows: Any, columns: Any) -> Any:
    """Return ``len(rows)·len(columns)`` zero vectors, local to the caller, for tuples of any type.

    LLVM promotes them to registers after it unrolls the loops that index them.
    """
    vector, count = Vector(pointer.dtype), len(rows) * len(columns)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value_type = ir.ArrayType(context.get_value_type(vector), count)
        slots = cgutils.alloca_once(builder, value_type)
        builder.store(value_type(None), slots)
        return builder.gep(slots, [_INT32(0), _INT32(0)])

    return types.CPointer(vector)(pointer, rows, columns), emit_ir
