"""The scale of the TV weight."""

import math


def compute_unit_weight(channel_count: int, spacing: tuple[float, ...]) -> float:
    """Return the weight whose effect on noise of sigma 1 matches weight 1 on a grey 2-D image."""
    return math.sqrt(2 * channel_count / sum(step**-2 for step in spacing))
