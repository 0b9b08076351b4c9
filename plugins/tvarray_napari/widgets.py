"""The Denoise and Deconvolve widgets, which process a layer or its preview in a worker thread."""

from collections.abc import Callable
from functools import partial
from typing import Any

import napari
import numpy as np
from magicgui import widgets
from napari.layers import Image
from napari.qt.threading import create_worker
from qtpy.QtCore import QObject, Qt, Signal
from qtpy.QtWidgets import QLabel, QProgressBar

import tvarray as tva
from tvarray_napari.layers import LayerRegion

PSF_KINDS = ("widefield", "confocal", "spinning-disk", "two-photon", "light-sheet")
#: Called as ``restore(values, sigma=..., progress=...)``.
Restorer = Callable[..., np.ndarray]


class CancelledError(Exception):
    """Raised by the progress callback to stop the worker."""


class ProgressSignals(QObject):
    """Sends progress from the worker thread to the GUI thread."""

    progressed = Signal(object)


class RestorationWidget(widgets.Container):
    """Base class of both widgets. `worker` is None while idle."""

    suffix = ""

    def __init__(self, viewer: napari.Viewer, *options: widgets.Widget) -> None:
        self._viewer, self._signals, self._is_cancelled = viewer, ProgressSignals(), False
        self.worker: Any = None
        self._preview_layer: Image | None = None
        self.image = widgets.create_widget(annotation=Image, label="Image")
        self.axes = widgets.LineEdit(
            label="Axes", tooltip="Z, Y and X for space, T for time, C or Q for independent images."
        )
        self.axes.native.setPlaceholderText("automatic, or e.g. TYX")
        self.sigma = widgets.FloatSpinBox(
            label="Noise", max=1e9, step=None, tooltip="Standard deviation, if known."
        )
        self.preview, self.run, self.cancel = (
            widgets.PushButton(text=text) for text in ("Preview the view", "Run", "Cancel")
        )
        self.sigma.native.setSpecialValueText("estimated")
        self.sigma.native.setDecimals(4)
        self.bar, self.status = QProgressBar(), QLabel()
        self.status.setWordWrap(True)
        self.status.setTextFormat(Qt.TextFormat.PlainText)
        buttons = [self.preview, self.run, self.cancel]
        super().__init__(widgets=[self.image, self.axes, *options, self.sigma, *buttons])
        for qt_widget in (self.bar, self.status):
            self.native.layout().addWidget(qt_widget)
        self.preview.clicked.connect(lambda: self._start_worker(is_preview=True))
        self.run.clicked.connect(lambda: self._start_worker(is_preview=False))
        self.cancel.clicked.connect(lambda: setattr(self, "_is_cancelled", True))
        self._signals.progressed.connect(self._show_progress)
        self._set_worker(None)

    def build_restorer(self, region: LayerRegion) -> Restorer:
        """Read the widget's values, which must happen on the GUI thread."""
        raise NotImplementedError

    def _start_worker(self, is_preview: bool) -> None:
        try:
            region = LayerRegion.from_layer(self.image.value, self.axes.value)
            region = region.crop_to_view(self._viewer.dims) if is_preview else region
            restorer = self.build_restorer(region)
        except ValueError as error:
            self.status.setText(str(error))
            return
        restore = partial(restorer, sigma=self.sigma.value or None, progress=self._report_progress)

        def process_region() -> np.ndarray:
            values = region.read_values()
            if not region.layer.rgb:
                return restore(values)
            return np.concatenate([restore(values[..., :3]), values[..., 3:]], axis=-1)

        self._is_cancelled = False
        self.status.setText("Working…")
        self._show_progress(tva.Progress(0, None))
        connections = {
            "returned": partial(self._add_result, region, is_preview),
            "errored": lambda error: self.status.setText(str(error)),
            "finished": lambda: self._set_worker(None),
        }
        self._set_worker(create_worker(process_region, _connect=connections, _ignore_errors=True))

    def _report_progress(self, progress: tva.Progress) -> None:
        if self._is_cancelled:
            raise CancelledError("Cancelled.")
        self._signals.progressed.emit(progress)

    def _show_progress(self, progress: tva.Progress) -> None:
        self.bar.setRange(0, progress.total or 0)  # A maximum of 0 shows a busy indicator.
        self.bar.setValue(progress.step)

    def _add_result(self, region: LayerRegion, is_preview: bool, result: np.ndarray) -> None:
        if self._preview_layer in self._viewer.layers:
            self._viewer.layers.remove(self._preview_layer)
        name = f"{region.layer.name} {self.suffix}" + " (preview)" * is_preview
        layer = self._viewer.add_layer(region.make_result_layer(result, name))
        self._preview_layer = layer if is_preview else None
        self.status.setText(f"Done, with axes {region.letters}.")

    def _set_worker(self, worker: Any) -> None:
        self.worker, self.cancel.enabled = worker, worker is not None
        self.preview.enabled = self.run.enabled = worker is None
        if worker is None:
            self._show_progress(tva.Progress(0, 1))


class Denoise(RestorationWidget):
    suffix = "denoised"

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        self.outliers = widgets.CheckBox(text="Replace hot and dead pixels")
        self.model = widgets.FileEdit(label="Model", filter="*.npz", nullable=True)
        self.model.tooltip = "A model from tvarray adapt or train. Leave empty for the default."
        super().__init__(napari_viewer, self.model, self.outliers)

    def build_restorer(self, region: LayerRegion) -> Restorer:
        options = {"model": self.model.value, "outliers": self.outliers.value}
        return partial(tva.denoise, **options, **region.get_axis_arguments())


class Deconvolve(RestorationWidget):
    suffix = "deconvolved"

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        self.kind = widgets.ComboBox(label="PSF", choices=[*PSF_KINDS, "from a layer"])
        self.psf = widgets.create_widget(annotation=Image, label="PSF layer")
        self.na = widgets.FloatSpinBox(label="NA", value=1.4, min=0.01, max=2, step=0.05)
        self.wavelength = widgets.FloatSpinBox(
            label="Emission wavelength, µm", value=0.52, step=0.001
        )
        self.immersion_index = widgets.FloatSpinBox(
            label="Immersion index", value=1.515, min=1, step=0.001
        )
        optics = self.na, self.wavelength, self.immersion_index
        super().__init__(napari_viewer, self.kind, self.psf, *optics)
        self.kind.changed.connect(self._enable_psf_inputs)
        self._enable_psf_inputs(self.kind.value)

    def _enable_psf_inputs(self, kind: str) -> None:
        self.psf.enabled = is_measured = kind == "from a layer"
        self.na.enabled = self.wavelength.enabled = self.immersion_index.enabled = not is_measured

    def build_restorer(self, region: LayerRegion) -> Restorer:
        if self.psf.enabled:
            psf = region.read_psf(self.psf.value)
            return partial(tva.deconvolve, psf=psf, **region.get_axis_arguments(psf.ndim))
        optics = {"na": self.na.value, "wavelength": self.wavelength.value}
        optics |= {"index": self.immersion_index.value, "kind": self.kind.value}
        spans = [region.box[axis] for axis in region.get_spatial_axes()]
        optics["image_shape"] = [span.stop - span.start for span in spans]
        compute_psf = partial(tva.psf, spacing=region.get_spacing_um(), **optics)
        return lambda values, **kwargs: tva.deconvolve(
            values, compute_psf(), **region.get_axis_arguments(), **kwargs
        )
