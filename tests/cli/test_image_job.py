"""The region of a chunked image that the command line assesses."""

import math

import pytest

from tvarray.cli.image_job import MAX_ASSESSED_SIZE, _get_central_box


@pytest.mark.parametrize(
    ("shape", "frame_count"),
    [((5000, 512, 512), 600), ((40, 512, 512), 40), ((5000, 64, 512, 512), 64)],
)
def test_assessed_box_crops_space_before_time(shape, frame_count):
    sides = [span.stop - span.start for span in _get_central_box(shape, time_axis=0)]
    assert sides[0] == frame_count
    assert min(sides[1:]) >= 15
    assert math.prod(sides) <= 1.1 * MAX_ASSESSED_SIZE
