"""The backend interface, which separates the algorithms from their arithmetic."""

from tvarray.backend.arrays import (
    Array,
    can_share_memory,
    concatenate_flat,
    convert_like,
    convert_per_item,
    copy_all_to_host,
    get_cached_constant,
    get_dlpack_device_type,
    get_dtype_and_device,
    get_library_name,
    get_namespace,
    get_widest_float,
    is_transformed_tensor,
    move_axis,
    reshape_per_item,
    slice_axis,
    split_first_axis,
    split_flat,
    sum_per_item,
    to_host,
    to_namespace_of,
)
from tvarray.backend.base import Backend, Differentiable
from tvarray.backend.caller import warn_at_caller
from tvarray.backend.correlation import get_dual_shape
from tvarray.backend.records import Gate, Layer, LayerParams, LayerState, Problem, State, Step
from tvarray.backend.registry import (
    BackendStatus,
    BackendUnavailableError,
    backends,
    choose_backend,
    use_backend,
)
from tvarray.backend.resource_limits import count_usable_cpus, get_free_memory
