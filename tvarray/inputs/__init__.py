"""Validation of user arguments, and conversion to the packed layout that backends use."""

from tvarray.inputs.layout import Axes, AxisSpec, Layout, Spacing
from tvarray.inputs.map_validation import validate_map
from tvarray.inputs.memory import MemoryEstimator, PackedSize, can_allocate, require_memory
from tvarray.inputs.parameter_maps import ParameterMap, ParameterMaps, is_spatially_varying
from tvarray.inputs.validated_input import ValidatedInput
from tvarray.inputs.validation import (
    as_array,
    is_complex,
    require_finite,
    select_real_dtype,
    validate_integer,
    validate_number,
    validate_option,
)
from tvarray.inputs.validity import MaskedImage
