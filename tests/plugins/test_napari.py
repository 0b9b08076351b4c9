"""The plugin in a napari window on an Xvfb display."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, compute_rms, load_astronaut, make_blobs

STACK = add_noise(make_blobs((24, 160, 200)), 20)
GEOMETRY = {"scale": (0.3, 0.1, 0.1), "translate": (1, 20, -5), "axis_labels": ("z", "y", "x")}


@pytest.fixture(scope="module")
def window(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("Xvfb"):
        requirements.skip_or_fail("Testing napari requires Linux and Xvfb.")
    read_fd, write_fd = os.pipe()
    command = f"Xvfb -displayfd {write_fd} -screen 0 1280x800x24 -nolisten tcp".split()
    with (
        subprocess.Popen(command, pass_fds=[write_fd]) as server,
        pytest.MonkeyPatch.context() as env,
    ):
        os.close(write_fd)
        with os.fdopen(read_fd) as stream:
            env.setenv("DISPLAY", f":{stream.readline().strip()}")
        env.setenv("NAPARI_CONFIG", str(tmp_path_factory.mktemp("napari") / "settings.yaml"))
        try:
            yield requirements.require_module("napari").Viewer()
        finally:
            requirements.require_module("napari").Viewer.close_all()
            server.terminate()


@pytest.fixture
def viewer(window):
    yield window
    window.layers.clear()
    window.window.remove_dock_widget("all")


def run_button_action(widget, button):
    """Click `button`, and process Qt events until the widget's worker finishes."""
    from qtpy.QtWidgets import QApplication

    QApplication.processEvents()
    button.native.click()
    deadline = time.monotonic() + 120
    while widget.worker is not None:
        assert time.monotonic() < deadline
        QApplication.processEvents()
        time.sleep(0.01)


def open_widget(viewer, name):
    return viewer.window.add_plugin_dock_widget("tvarray", name)[1]


def test_denoise_adds_aligned_layer(viewer):
    layer, widget = (
        viewer.add_image(STACK, name="cells", **GEOMETRY),
        open_widget(viewer, "Denoise"),
    )
    steps = []
    widget.bar.valueChanged.connect(steps.append)
    run_button_action(widget, widget.run)
    assert widget.status.text() == "Done, with axes ZYX."
    result = viewer.layers["cells denoised"]
    assert_array_equal(result.data, tva.denoise(STACK, spacing=GEOMETRY["scale"]))
    assert_allclose(result.extent.world, layer.extent.world)
    assert result.axis_labels == GEOMETRY["axis_labels"]
    assert max(steps) > 0


def test_preview_covers_view_and_replaces_previous(viewer):
    layer, widget = viewer.add_image(STACK, **GEOMETRY), open_widget(viewer, "Denoise")
    viewer.scene.camera.zoom *= 4
    viewer.screenshot(flash=False)
    for _ in range(2):
        run_button_action(widget, widget.preview)
    _, preview = viewer.layers
    corner = np.round(layer.world_to_data(preview.data_to_world((0, 0, 0)))).astype(int)
    box = tuple(map(slice, corner, corner + preview.data.shape))
    assert preview.data.size < STACK.size / 6
    assert compute_rms(preview.data - make_blobs(STACK.shape)[box]) < 10
    assert (preview.extent.world[0, 1:] < viewer.scene.camera.center[1:]).all()


def test_rgba_layer_keeps_dtype_and_alpha(viewer):
    image = np.dstack(
        [add_noise(load_astronaut(), 15).clip(0, 255), np.full((96, 96), 200)]
    ).astype("u1")
    viewer.add_image(image, rgb=True)
    run_button_action(widget := open_widget(viewer, "Denoise"), widget.run)
    result = viewer.layers[-1].data
    assert (result.dtype, np.ptp(result[..., 3]), viewer.layers[-1].rgb) == (np.uint8, 0, True)
    assert compute_rms(result[..., :3] - load_astronaut()) < 8


def test_deconvolve_accepts_optics_or_psf_layer(viewer):
    optics = {"na": 1.4, "wavelength": 0.52, "index": 1.515, "spacing": (0.05, 0.05)}
    psf = tva.psf(**optics)
    image = add_noise(ndimage.convolve(make_blobs((64, 64)), psf), 2)
    layer = viewer.add_image(image, scale=(50, 50), units="nm")
    run_button_action(widget := open_widget(viewer, "Deconvolve"), widget.run)
    assert_allclose(viewer.layers[-1].data, tva.deconvolve(image, psf), atol=0.05)
    measured = viewer.add_image(psf)
    widget.kind.value, widget.psf.value, widget.image.value = "from a layer", measured, layer
    run_button_action(widget, widget.run)
    assert_allclose(viewer.layers[-1].data, viewer.layers[1].data, atol=0.05)


def test_deconvolve_sizes_psf_for_stack(viewer, monkeypatch):
    psfs = []
    monkeypatch.setattr(tva, "deconvolve", lambda values, psf, **_: psfs.append(psf) or values)
    layer = viewer.add_image(np.ones((20, 12, 30)), scale=(0.1, 0.3, 0.1), units="µm")
    layer.axis_labels = "y", "z", "x"
    run_button_action(widget := open_widget(viewer, "Deconvolve"), widget.run)
    assert psfs[0].shape == (23, 39, 59)


def test_invalid_input_and_cancel_add_no_layer(viewer):
    viewer.add_image(STACK[:4])
    widget = open_widget(viewer, "Deconvolve")
    run_button_action(widget, widget.run)
    assert "requires the voxel size" in widget.status.text()
    widget = open_widget(viewer, "Denoise")
    widget.axes.value = "YX"
    run_button_action(widget, widget.run)
    assert "a letter for each" in widget.status.text()
    widget.axes.value = "TYX"
    widget.run.native.click()
    run_button_action(widget, widget.cancel)
    assert (widget.status.text(), len(viewer.layers), widget.run.enabled) == ("Cancelled.", 1, True)
