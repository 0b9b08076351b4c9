"""The GDAL_NODATA tag: one fill value for all samples, stored as text."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tvarray.io.picture import Picture
from tvarray.io.portable_metadata import PORTABLE_FIELDS

NODATA_TAG = 42113


def parse_nodata(page: Any) -> tuple[float, ...]:
    """Return the fill value that `page` declares, if any."""
    text = str(page.tags.valueof(NODATA_TAG, "")).replace(",", ".")  # Some locales write a comma.
    for number_type in (int, float):  # A float would round a 64-bit integer.
        with suppress(ValueError):
            return (number_type(text),)
    return ()


def restrict_nodata(image: Picture) -> Picture:
    """Reduce `nodata` to the first value that the dtype can represent."""
    nodata = [value.real.item() for value in image.encoding.fill_values]
    if not nodata and image.values.dtype.kind in "fc":
        nodata = [value for value in image.nodata if math.isnan(value)][:1]
    dropped = [f"{PORTABLE_FIELDS['nodata']} {value}" for value in nodata[1:] if value != nodata[0]]
    return replace(image, nodata=tuple(nodata[:1])).with_dropped(*dropped)


def build_nodata_tags(image: Picture) -> list[Any]:
    """Return tifffile's extratags for the result of `restrict_nodata`."""
    return [(NODATA_TAG, "s", 0, str(value + 0), False) for value in image.nodata]
