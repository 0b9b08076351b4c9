"""Truncated TIFF files are rejected under any logging configuration."""

import logging
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import tvarray as tva

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.fixture(params=["level", "disabled", "filter", "global"])
def silenced_logger(request, monkeypatch):
    logger = tifffile.logger()
    level = logger.level
    monkeypatch.setattr(logger, "disabled", request.param == "disabled")
    monkeypatch.setattr(logger, "filters", [lambda record: request.param != "filter"])
    logger.setLevel(logging.CRITICAL if request.param == "level" else level)
    logging.disable(logging.CRITICAL if request.param == "global" else logging.NOTSET)
    yield
    logging.disable(logging.NOTSET)
    logger.setLevel(level)


@pytest.mark.usefixtures("silenced_logger")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"imagej": True},
        {"ome": True},
        {"metadata": None},
        {"metadata": None, "compression": "zlib"},
        {"metadata": None, "description": "state.acq.numberOfFrames=10"},
    ],
)
def test_truncated_tiff_is_rejected(rng, options):
    values = rng.integers(0, 4000, (10, 32, 32), np.uint16)
    tifffile.imwrite("a.tif", values, **options)
    assert_array_equal(tva.read("a.tif"), values)
    content = Path("a.tif").read_bytes()
    for fraction in (0.15, 0.5, 0.85):
        Path("b.tif").write_bytes(content[: int(fraction * len(content))])
        with pytest.raises(ValueError, match="truncated"):
            tva.read("b.tif")


def test_tifffile_logs_errors_of_other_callers(caplog):
    tifffile.imwrite("a.tif", np.zeros((8, 9), np.uint8))
    tva.read("a.tif")
    tifffile.logger().error("page %d", 3)
    assert [(r.getMessage(), r.pathname) for r in caplog.records] == [("page 3", __file__)]
