"""The order of slice files."""

from pathlib import Path

import pytest

from tvarray.io.slice_order import sort_slices


@pytest.mark.parametrize(
    "stems",
    [
        "z-10.5um z-1.0um z0.25um z0.5um z2um",
        "z-2 z-1 z0 z+1 z10",
        "z_-3 z_-2.5 z_-1",
        "-2 -1 0 1",
        "slice-1 slice-2 slice-10",
        "a A1 a2 A10 b1",
        "2024-01-09_z-1 2024-01-09_z1 2024-01-10_z-1",
        "s1.1 s1.2 s1.9 s1.10 s1.11 s2.1",
        "1.2.840.2 1.2.840.11 1.2.840.100",
        "img.2 img.11",
        "run2/z3 run10/z1",
        "id12345678901234567890123456789012 id12345678901234567890123456789013",
    ],
)
def test_slices_are_sorted_numerically(stems, rng):
    expected = [Path("scan-1", f"{stem}.tif") for stem in stems.split()]
    assert sort_slices(rng.permutation(expected).tolist()) == expected
