"""Optics, channel colours and time stamps in a conversion to OME-TIFF."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import ome_types
import pytest

import tvarray as tva
from tests.support.ome_files import validate_ome_tiff
from tests.support.requirements import require_module
from tests.support.vendor_files import write_czi, write_lif, write_nd2
from tvarray.io.acquisition import Acquisition

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def convert_to_ome(image):
    tva.write("b.ome.tif", image)
    validate_ome_tiff("b.ome.tif")
    return ome_types.from_tiff("b.ome.tif")


def get_plane_times(document):
    return {(p.the_t, p.the_z, p.the_c): p.delta_t for p in document.images[0].pixels.planes}


def get_colours(document):
    return [c.color.as_rgb_tuple(alpha=False) for c in document.images[0].pixels.channels]


@pytest.mark.parametrize("second_na", [1.4, 1.2])
def test_optics_round_trip(second_na):
    first = {"na": 1.4, "index": 1.518, "wavelength": 0.525, "pinhole": 1.5}
    first["kind"] = "spinning-disk"
    optics = (first, first | {"na": second_na, "wavelength": 0.7, "excitation": 0.561})
    image = tva.write("a.tif", np.zeros((2, 8, 9), "uint8"), axes="CYX")
    document = convert_to_ome(replace(image, optics=optics))
    channel = document.images[0].pixels.channels[1]
    assert (channel.emission_wavelength, channel.excitation_wavelength) == (700, 561)
    assert channel.acquisition_mode.value == "SpinningDiskConfocal"
    assert document.instruments[0].objectives[0].immersion.value == "Oil"
    assert tva.read("b.ome.tif").optics == tuple(map(pytest.approx, optics))


def test_time_stamps_follow_renamed_and_reordered_axes():
    image = tva.write("a.tif", np.zeros((2, 3, 8, 9), "uint8"), axes="TZYX")
    acquisition = Acquisition(time_axes="TZ", seconds=np.arange(6.0).reshape(2, 3))
    image = replace(image, acquisition=acquisition).with_overrides("ZTYX", None)
    expected = {(t, z, 0): 3 * z + t for t, z in np.ndindex(3, 2)}
    assert get_plane_times(convert_to_ome(image)) == expected


def test_nd2_keeps_colour_and_time_stamps_of_its_position():
    require_module("nd2")
    write_nd2(Path("a.nd2"), np.zeros((2, 3, 8, 10), "uint16"))
    document = convert_to_ome(tva.read("a.nd2", series=1))
    assert get_colours(document) == [(255, 0, 0)]
    assert get_plane_times(document) == {(0, z, 0): 1.5 + z / 2 for z in range(3)}


def test_czi_keeps_wavelength_colour_and_time_stamps():
    require_module("czifile")
    dimensions = (
        "<Channels><Channel><Color>#FF0080FF</Color><EmissionWavelength>461</EmissionWavelength>"
        "</Channel></Channels><T><Positions><List><Offsets>0 2.5</Offsets></List></Positions></T>"
    )
    tiles = [(np.zeros((8, 9), "uint8"), {"T": t}) for t in range(2)]
    write_czi(Path("a.czi"), tiles, dimensions=dimensions)
    document = convert_to_ome(tva.read("a.czi"))
    assert document.images[0].pixels.channels[0].emission_wavelength == 461
    assert get_colours(document) == [(0, 128, 255)]
    assert get_plane_times(document) == {(0, 0, 0): 0, (1, 0, 0): 2.5}


def test_lif_keeps_aperture_colours_and_time_stamps():
    require_module("liffile")
    file_times = " ".join(f"{13 * 10**16 + index * 10**7:x}" for index in range(6))
    xml = f'<TimeStampList>{file_times}</TimeStampList><Setting NumericalAperture="1.3"/>'
    write_lif(Path("a.lif"), {"image": np.zeros((3, 2, 8, 9), "uint16")}, xml)
    document = convert_to_ome(tva.read("a.lif"))
    assert document.instruments[0].objectives[0].lens_na == 1.3
    assert get_colours(document) == [(0, 255, 0)] * 2
    assert get_plane_times(document) == {(0, z, c): 2 * z + c for z, c in np.ndindex(3, 2)}
