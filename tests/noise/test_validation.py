"""Validation of the argument `sigma`, and its round trip from `estimate_noise`."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import tvarray as tva
from tests.support.noise_samples import (
    make_failing_case,
    make_mixed_noise_batch,
)
from tests.support.samples import (
    make_cells,
)
from tvarray.backend import to_host


@pytest.mark.parametrize(
    "item_count", [make_failing_case(2, reason="The coloured noise gets no sigma map"), 3]
)
def test_passing_estimate_as_sigma_reproduces_default(library, rng, item_count):
    images = library.array(make_mixed_noise_batch(rng)[:item_count])
    options = {"axes": (1, 2), "model": "filters-small"}
    noise = tva.estimate_noise(images, axes=(1, 2))
    assert all(table is not None for table in (noise.spectrum, noise.curve, noise.field))
    result = to_host(tva.denoise(images, sigma=noise, **options))
    assert_allclose(result, to_host(tva.denoise(images, **options)), atol=0.01)


@pytest.mark.parametrize(
    ("sigma", "message"),
    [
        (-1, "sigma must be a finite number, at least 0"),
        (tva.Noise(1, gain=np.eye(8)), "one value per image of a batch or per channel"),
        (tva.Noise(1, spectrum=np.ones(5)), r"spectrum has shape \(5,\), which is incompatible"),
        (tva.Noise(1, field=-np.ones((2, 2))), "field must be finite and at least 0, got -1"),
        (tva.Noise(1, basis=[2]), r"basis must be an orthonormal 1×1 matrix"),
        (tva.Noise(1, curve=([2, 1], [1, 1])), "curve must have ascending intensities"),
        (tva.Noise(1, correlation=1), "correlation must be below 1"),
        (tva.Noise(1, correlation=(0.1,)), "one value for each of axes"),
        (tva.Noise(1, gain=-1), "gain must be"),
    ],
)
def test_denoise_rejects_invalid_sigma(sigma, message):
    with pytest.raises(ValueError, match=message):
        tva.denoise(np.ones((8, 8)), sigma=sigma)


@pytest.mark.parametrize(
    ("change", "table"), [({"correlation": 0.1}, "spectrum"), ({"gain": 1000}, "curve")]
)
def test_denoise_warns_if_table_overrides_summary(rng, change, table):
    flux = 20 * make_cells((128, 128))
    image = flux + ndimage.gaussian_filter(rng.poisson(flux) - flux, 0.7)
    noise, options = replace(tva.estimate_noise(image), **change), {"model": "filters-small"}
    with pytest.warns(UserWarning, match=f"Noise.{table}.* overrides .* Set {table}=None"):
        tva.denoise(image, sigma=noise, **options)
    tva.denoise(image, sigma=replace(noise, **{table: None}), **options)


@pytest.mark.filterwarnings("error::UserWarning")
def test_scaled_estimate_and_tables_alone_do_not_warn(rng):
    images, options = make_mixed_noise_batch(rng), {"axes": (1, 2), "model": "filters-small"}
    noise = tva.estimate_noise(images, axes=(1, 2))
    tva.denoise(images, sigma=replace(noise, sigma=0.5 * noise.sigma), **options)
    tables = tva.Noise(5, spectrum=noise.spectrum, curve=([0, 255], [0.5, 2]))
    tva.denoise(images, sigma=tables, **options)
