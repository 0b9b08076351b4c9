"""The kind of microscope and the pinhole, as each format declares them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tvarray as tva
from tests.support.requirements import require_module
from tests.support.vendor_files import write_czi, write_lif, write_nd2
from tvarray.io.optics_metadata import MODE_PATTERN_BY_KIND, identify_kind

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("WideField Fluorescence Epifluorescence", "widefield"),
        ("WideField Brightfield", "bright-field"),
        ("WideField Phase Transmitted", "phase contrast"),
        ("brightfield diContrast camera", "DIC"),
        ("fluorescence laserScanConfocal transmitDetector", "bright-field"),
        ("fluorescence camera TIRF", "TIRF"),
        ("TotalInternalReflection", "TIRF"),
        ("SecondHarmonicGenerationImaging", "SHG"),
        ("fluorescence camera iSIM", "SIM"),
        ("fluorescence spinningDiskConfocal sora", "SIM"),
        ("fluorescence laserScanConfocal multiphoton", "two-photon"),
        ("MultiPhotonMicroscopy", "two-photon"),
        ("sweptFieldConfocalSlit", "slit-scanning"),
        ("ATLConfocalSettingDefinition", "confocal"),
        ("ATLCameraSettingDefinition", None),
        ("SingleMoleculeImaging", None),
    ],
)
def test_mode_identifies_kind(mode, expected):
    assert identify_kind(mode) == expected


def test_every_kind_round_trips_through_ome_tiff():
    optics = tuple({"kind": kind} for kind in MODE_PATTERN_BY_KIND)
    image = tva.write("a.tif", np.zeros((len(optics), 8, 9), "uint8"), axes="CYX")
    tva.write("b.ome.tif", replace(image, optics=optics))
    assert tva.read("b.ome.tif").optics == optics


@pytest.mark.parametrize(("modality_mask", "kind"), [(0x201, "confocal"), (0x401, "spinning-disk")])
def test_nd2_pinhole_is_converted_to_airy_units(modality_mask, kind):
    require_module("nd2")
    probe = {
        "m_sName": "GFP",
        "m_EmissionSpectrum": {
            "pPoint": {"Point0": {"eType": 4, "dWavelength": 500.0, "dTValue": 1.0}}
        },
    }
    plane = {"uiModalityMask": modality_mask, "dPinholeDiameter": 61.0, "pFluorescentProbe": probe}
    microscope = {"dObjectiveNA": 1.25, "dObjectiveMag": 100.0, "dZoom": 3.0}
    write_nd2(Path("a.nd2"), np.zeros((1, 3, 8, 10), "uint16"), plane, microscope)
    (optics,) = tva.read("a.nd2").optics
    assert (optics["kind"], optics["pinhole"]) == (kind, pytest.approx(1.25))


def test_czi_gives_contrast_method_and_airyscan_pinhole():
    require_module("czifile")
    channels = [
        "<AcquisitionMode>WideField</AcquisitionMode><ContrastMethod>DIC</ContrastMethod>",
        "<PinholeSizeAiry>8.7</PinholeSizeAiry>",
        "<PinholeSizeAiry>8.7</PinholeSizeAiry><ChannelType>AiryScanFast3D</ChannelType>",
    ]
    xml = "".join(f"<Channel>{channel}</Channel>" for channel in channels)
    tiles = [(np.zeros((8, 9), "uint8"), {"C": c}) for c in range(3)]
    write_czi(Path("a.czi"), tiles, dimensions=f"<Channels>{xml}</Channels>")
    assert tva.read("a.czi").optics == ({"kind": "DIC"}, {"pinhole": 8.7}, {"pinhole": 0.2})


def test_lif_gives_contrast_method_of_each_camera_channel():
    require_module("liffile")
    channels = [f'<WideFieldChannelInfo ContrastingMethodName="{n}"/>' for n in ("FLUO", "TL-BF")]
    xml = f'<Setting NumericalAperture="1.3">{"".join(channels)}</Setting>'
    write_lif(Path("a.lif"), {"image": np.zeros((3, 2, 8, 9), "uint16")}, xml)
    assert tva.read("a.lif").optics == ({"na": 1.3}, {"na": 1.3, "kind": "bright-field"})
