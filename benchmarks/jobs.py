"""One call of every public function, on inputs that were not used for tuning.

As a script, it prints the time of one first call: python benchmarks/jobs.py DEVICE FUNCTION.
"""

import importlib
import sys
import tempfile
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from scipy import ndimage

import tvarray as tva
from common import LIBRARY_NAMES, measure_seconds

SIGMA = 20
#: The shape, dtype and axis arguments of each input.
INPUTS = {
    "tiny": ((24, 24), "f4", {}),
    "medium": ((600, 600), "f4", {}),
    "large": ((1900, 1900), "f4", {}),
    "narrow": ((40_001, 9), "f4", {}),
    "uint16": ((599, 601), "u2", {}),
    "float64": ((600, 600), "f8", {}),
    "colour": ((350, 350, 3), "f4", {"channel_axis": -1}),
    "volume": ((50, 85, 85), "f4", {}),
    "time series": ((50, 85, 85), "f4", {"time_axis": 0}),
    "batch": ((225, 40, 40), "f4", {"axes": (1, 2)}),
}
TIME_SERIES_FUNCTIONS = "estimate_noise", "assess", "denoise", "deconvolve"


class Scene:
    """Smooth bands with sharp edges, as the `clean`, `noisy` and `blurred` arrays of `xp`."""

    def __init__(self, name, xp):
        shape, dtype, options = INPUTS[name]
        self.options, self.xp = options, xp
        spatial_axes = range("time_axis" in options, len(shape) - ("channel_axis" in options))
        self.axes = options.get("axes", tuple(spatial_axes))
        rng = np.random.default_rng(7)
        field = ndimage.gaussian_filter(rng.normal(size=shape), 5)
        clean = 1000 + 100 * np.sin(2 * field / field.std()) + 150 * (field > 0)
        blurred = ndimage.uniform_filter(clean, 5, axes=self.axes)
        images = clean, rng.normal(clean, SIGMA), rng.normal(blurred, SIGMA)
        self.clean, self.noisy, self.blurred = (xp.asarray(x.astype(dtype)) for x in images)
        self.mask = xp.asarray(rng.random(shape) < 0.3)
        self.psf = np.full((5,) * len(self.axes), 0.2 ** len(self.axes))

    def supports_function(self, name):
        return "time_axis" not in self.options or name in TIME_SERIES_FUNCTIONS

    @cached_property
    def vector_field(self):
        return self.xp.stack([self.noisy] * len(self.axes))


def scale_by_half(values):
    return values / 2


def run_restore(scene):
    operator = scale_by_half, scale_by_half
    measured = scale_by_half(scene.noisy)
    return tva.restore(measured, operator, shape=measured.shape, weight=4, **scene.options)


def denoise_dask_array(scene):
    import dask.array as da

    chunks = [-(-length // 2) if length > 100 else length for length in scene.noisy.shape]
    image = da.from_array(scene.noisy, chunks, asarray=False)
    return tva.denoise_tv(image, 16, **scene.options).compute()


def denoise_data_array(scene):
    import xarray as xr

    return tva.denoise_tv(xr.DataArray(scene.noisy), 16, **scene.options)


def apply_small_model(scene):
    options = scene.options | {"axes": scene.axes[-2:]}
    return tva.load_model("filters-small").apply(scene.noisy, SIGMA, **options)


def compute_psf(scene):
    pixel_size = 30 / len(scene.noisy)
    return tva.psf(na=1.4, index=1.515, wavelength=0.52, spacing=(0.15, pixel_size, pixel_size))


@cache
def generate_beads(side):
    points = np.zeros((24, side, side))
    points[12, 20::40, 20::40] = 2e5
    return np.random.default_rng(0).poisson(100 + ndimage.gaussian_filter(points, 1.5))


def save_and_load_model(_):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.npz")
        tva.load_model("filters-large").save(path)
        return tva.load_model(path)


#: Each entry of these tables is a function of a `Scene`.
ANALYSIS_FUNCTIONS = {
    "gradient": lambda s: tva.gradient(s.noisy, **s.options),
    "divergence": lambda s: tva.divergence(s.vector_field, **s.options),
    "total_variation": lambda s: tva.total_variation(s.noisy, **s.options),
    "estimate_noise": lambda s: tva.estimate_noise(s.noisy, **s.options),
    "assess": lambda s: tva.assess(s.noisy, s.clean, **s.options),
    "predict": lambda s: tva.load_model("local-tv").predict(s.noisy, SIGMA, **s.options),
}
#: These return an estimate of `Scene.clean`.
RESTORATION_FUNCTIONS = {
    "solve_tv": lambda s: tva.solve_tv(s.noisy, 16, **s.options).image,
    "denoise_tv, no weight": lambda s: tva.denoise_tv(s.noisy, **s.options),
    "denoise_tv, Dask": denoise_dask_array,
    "denoise_tv, xarray": denoise_data_array,
    "denoise, local-tv": lambda s: tva.denoise(s.noisy, model="local-tv", **s.options),
    "apply, filters-small": apply_small_model,
    "denoise": lambda s: tva.denoise(s.noisy, **s.options),
    "deconvolve, TV": lambda s: tva.deconvolve(s.blurred, s.psf, weight=4, **s.options),
    "deconvolve": lambda s: tva.deconvolve(s.blurred, s.psf, **s.options),
    "inpaint, TV": lambda s: tva.inpaint(s.noisy, s.mask, weight=10, **s.options),
    "inpaint": lambda s: tva.inpaint(s.noisy, s.mask, **s.options),
    "restore, TV": run_restore,
}
IMAGE_FUNCTIONS = ANALYSIS_FUNCTIONS | RESTORATION_FUNCTIONS
#: The cost of these depends on their parameters more than on the kind of input.
SETUP_FUNCTIONS = {
    "adapt, 50 steps": lambda s: tva.adapt([s.noisy], steps=50),
    "train_filters, 50 steps": lambda s: tva.train_filters([s.clean], sigma=SIGMA, steps=50),
    "train_weights, 50 steps": lambda s: tva.train_weights([s.clean], sigma=SIGMA, steps=50),
    "psf": compute_psf,
    "psf_from_beads": lambda s: tva.psf_from_beads(generate_beads(len(s.noisy) // 4)),
    "save, load_model": save_and_load_model,
}


def main(device, function_name):
    xp = importlib.import_module(LIBRARY_NAMES[device])
    function = (IMAGE_FUNCTIONS | SETUP_FUNCTIONS)[function_name]
    print(measure_seconds(partial(function, Scene("medium", xp)), budget=0, warm_up=False, xp=xp))


if __name__ == "__main__":
    main(*sys.argv[1:])
