"""Namespaces, devices and transfers: the operations that differ between array libraries."""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import accumulate
from types import ModuleType
from typing import Any, TypeAlias

import array_api_compat as compat
import array_api_extra as xpx
import numpy as np

#: An array of any library that follows the Array API. The standard defines no static type.
Array: TypeAlias = Any

#: Device types by DLPack code. Code 3 is host memory pinned for CUDA.
DEVICE_TYPES = {1: "cpu", 2: "cuda", 3: "cpu", 4: "opencl", 7: "vulkan", 8: "metal", 10: "rocm"}
DEVICE_TYPES[14] = "oneapi"

#: To concatenate more arrays than this, CuPy uploads a pointer table, which no graph can record.
MAX_CONCAT_COUNT = 8

_NAMESPACES: dict[type, Any] = {}
_CONSTANTS: dict[tuple[Any, ...], Any] = {}


def get_namespace(array: Array) -> Any:
    """Return the Array API namespace of `array`."""
    if type(array) not in _NAMESPACES:
        # NumPy 2 needs no wrapper, and the wrapper is slow to import and to call.
        is_numpy = isinstance(array, np.ndarray | np.generic)
        xp = np if is_numpy else compat.array_namespace(array)
        if compat.is_cupy_array(array):  # The wrapper's clip synchronises the device.
            xp = _override_functions(xp, clip=sys.modules["cupy"].clip)
        if compat.is_torch_array(array):
            xp = _add_mps_fallbacks(xp)
        _NAMESPACES[type(array)] = xp
    return _NAMESPACES[type(array)]


def _override_functions(module: Any, **functions: Any) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module), **functions)
    return copy


@cache  # Subclasses of Tensor must get the same object.
def _add_mps_fallbacks(xp: Any) -> ModuleType:
    """Return PyTorch's namespace, with eigendecompositions on the CPU for MPS, which has none."""

    def eigh(matrices: Array) -> tuple[Array, Array]:
        values, vectors = xp.linalg.eigh(matrices.cpu() if matrices.is_mps else matrices)
        return values.to(matrices.device), vectors.to(matrices.device)

    def eigvalsh(matrices: Array) -> Array:
        values = xp.linalg.eigvalsh(matrices.cpu() if matrices.is_mps else matrices)
        return values.to(matrices.device)

    return _override_functions(
        xp, linalg=_override_functions(xp.linalg, eigh=eigh, eigvalsh=eigvalsh)
    )


def get_library_name(array: Array) -> str:
    """Return the name of the library of `array`, such as "numpy" or "torch"."""
    return str(get_namespace(array).__name__).removeprefix("array_api_compat.").partition(".")[0]


def get_dtype_and_device(array: Array) -> dict[str, Any]:
    """Return the keyword arguments that create an array with the dtype and device of `array`."""
    return {"dtype": array.dtype, "device": compat.device(array)}


def to_host(array: Array) -> np.ndarray:
    """Convert `array` to NumPy. This synchronises its device."""
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    if compat.is_torch_array(array):
        return np.asarray(array.numpy(force=True))
    if compat.is_cupy_array(array):
        return np.asarray(array.get())
    if compat.is_jax_array(array):
        return np.asarray(array)
    return np.from_dlpack(array, device="cpu")


def copy_all_to_host(*arrays: Array) -> list[np.ndarray]:
    """Convert real `arrays` to NumPy float64 with one device synchronisation."""
    values = to_host(concatenate_flat(arrays)).astype(float)
    return split_flat(values, [array.shape for array in arrays])


def get_cached_constant(factory: Callable[..., np.ndarray], array: Array, *args: Hashable) -> Array:
    """Return ``convert_like(factory(*args), array)``, uploaded once for each dtype and device."""
    if compat.is_torch_array(array):  # A tensor retains the autograd mode of its creation.
        return convert_like(factory(*args), array)
    cache_key = factory, args, type(array), array.dtype, str(compat.device(array))
    if cache_key not in _CONSTANTS:
        constant = convert_like(factory(*args), array)
        to_host(constant)  # Synchronise before other streams use it.
        _CONSTANTS[cache_key] = constant
    return _CONSTANTS[cache_key]


def convert_like(values: Array, array: Array, dtype: Any = None) -> Array:
    """Convert `values` to the library, device and, by default, dtype of `array`."""
    xp, dtype = get_namespace(array), array.dtype if dtype is None else dtype
    if isinstance(values, np.ndarray | np.generic) and xp is not np:
        # Copy, because PyTorch rejects read-only arrays and negative strides.
        return xp.asarray(np.array(values, order="C"), dtype=dtype, device=compat.device(array))
    values = values if get_namespace(values) is xp else xp.from_dlpack(values)
    return xp.astype(values, dtype, copy=False)


def to_namespace_of(result: Array, reference: Array) -> Array:
    """Convert a backend's `result` to the array library of `reference`."""
    xp = get_namespace(reference)
    if xp is np:
        return to_host(result)
    if get_namespace(result) is xp:
        return result
    # Other libraries need a contiguous, writable array.
    is_exportable = result.flags.c_contiguous and getattr(result.flags, "writeable", True)
    copy = None if is_exportable else True
    return xp.from_dlpack(get_namespace(result).asarray(result, order="C", copy=copy))


def can_share_memory(array: Array) -> bool:
    """Whether `array` is a PyTorch or JAX array that DLPack can export and autograd ignores."""
    if compat.is_torch_array(array):
        # DLPack would drop a lazy negation.
        if is_transformed_tensor(array) or array.requires_grad or array.is_neg():
            return False
    elif not compat.is_jax_array(array) or isinstance(array, sys.modules["jax"].core.Tracer):
        return False
    try:
        with use_device_of(array):
            array.__dlpack__()
    except (BufferError, RuntimeError, ValueError):  # Sharded, batched or a lazy conjugate.
        return False
    return "bfloat" not in str(array.dtype) and "float8" not in str(array.dtype)


def is_transformed_tensor(tensor: Array) -> bool:
    """Whether PyTorch is compiling, tracing, batching or forward-differentiating `tensor`."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    functorch = torch._C._functorch
    if functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor):
        return True
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def use_device_of(array: Array) -> AbstractContextManager[object]:
    """Make the GPU of `array` current, as CuPy's kernels and PyTorch's DLPack export require."""
    if compat.is_torch_array(array) and array.is_cuda:
        return sys.modules["torch"].cuda.device(array.device)
    return array.device if compat.is_cupy_array(array) else nullcontext()


def get_dlpack_device_type(array: Array) -> str | None:
    """Return the device type of `array`, such as "cuda", or None unless `can_share_memory`."""
    return DEVICE_TYPES.get(array.__dlpack_device__()[0]) if can_share_memory(array) else None


def get_widest_float(array: Array) -> Any:
    """Return float64 if the device of `array` supports it, else float32."""
    xp = get_namespace(array)
    if compat.is_torch_array(array) and array.is_xpu:  # Allocation succeeds even without support.
        properties = sys.modules["torch"].xpu.get_device_properties(array.device)
        return xp.float64 if properties.has_fp64 else xp.float32
    available = xp.__array_namespace_info__().dtypes(device=compat.device(array))
    return available.get("float64", xp.float32)


def reshape_per_item(values: Array, array: Array) -> Array:
    """Reshape `values`, (items,), to broadcast against `array`, (items, ...)."""
    return get_namespace(values).reshape(values, (-1,) + (1,) * (array.ndim - 1))


def convert_per_item(values: np.ndarray, array: Array, dtype: Any = None) -> Array:
    """Apply `convert_like` and `reshape_per_item` to the host array `values`."""
    return reshape_per_item(convert_like(values, array, dtype), array)


def move_axis(array: Array, source: Any, destination: Any) -> Array:
    """Equivalent to ``moveaxis``, for which ``torch.vmap`` has no batching rule."""
    order = np.moveaxis(np.empty(range(array.ndim)), source, destination).shape
    return get_namespace(array).permute_dims(array, order)


def split_first_axis(array: Array) -> list[Array]:
    """Equivalent to ``unstack``, whose PyTorch wrapper calls ``moveaxis``."""
    return [array[index, ...] for index in range(array.shape[0])]


def concatenate_flat(arrays: Sequence[Array]) -> Array:
    """Flatten `arrays` into one vector, with operations that a CUDA graph can record."""
    xp = get_namespace(arrays[0])
    if len(arrays) > MAX_CONCAT_COUNT:
        starts = range(0, len(arrays), MAX_CONCAT_COUNT)
        return concatenate_flat(
            [concatenate_flat(arrays[i : i + MAX_CONCAT_COUNT]) for i in starts]
        )
    return xp.concat([xp.reshape(array, (-1,)) for array in arrays])


def split_flat(vector: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Invert `concatenate_flat`."""
    xp, ends = get_namespace(vector), accumulate(map(math.prod, shapes))
    return [
        xp.reshape(vector[end - math.prod(shape) : end], shape)
        for end, shape in zip(ends, shapes, strict=True)
    ]


def slice_axis(array: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return array[(slice(None),) * (axis % array.ndim) + (slice(start, stop), ...)]


def pad_axis(array: Array, axis: int, before: int, after: int) -> Array:
    """Extend one axis of `array` with zeros."""
    widths = [(before, after) if a == axis % array.ndim else (0, 0) for a in range(array.ndim)]
    return xpx.pad(array, widths, xp=get_namespace(array))


def sum_per_item(array: Array) -> Array:
    """Sum `array` over all axes but the first."""
    xp = get_namespace(array)
    if compat.is_cupy_array(array) and array.ndim > 2:  # CuPy uses one block per output.
        array = xp.sum(array, axis=-1)
    return xp.sum(array, axis=tuple(range(1, array.ndim)))
