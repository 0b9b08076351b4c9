"""Indexing, padding and filtering of the grid axes of packed arrays."""

from tvarray.arrays.filtering import (
    GAUSSIAN_TRUNCATION,
    build_dct_matrix,
    smooth_gaussian,
    smooth_gaussian_zero_padded,
)
from tvarray.arrays.indexing import (
    limit_sample_counts,
    merge_groups,
    mirror_indices,
    sample_run_indices,
    take_grid_indices,
    take_indices,
)
from tvarray.arrays.padding import crop_margin, pad_reflect, pad_zeros
