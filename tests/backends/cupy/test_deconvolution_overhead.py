"""The host's operations per stage of the default deconvolution of a volume."""

import numpy as np

import tvarray as tva
from tests.backends.cupy.test_host_overhead import count_operations  # noqa: F401
from tests.support.psfs import make_gaussian_psf
from tvarray.backend import get_namespace


def test_stage_synchronises_only_to_stop(count_operations):  # noqa: F811
    def count_call(max_iter):
        def deconvolve_volume(image, backend):
            volume = get_namespace(image).reshape(image[:16, :16], (4, 8, 8))
            psf, noise = make_gaussian_psf((3, 3, 3), 1), tva.Noise(20.0, gain=1)
            options = {"sigma": noise, "boundary": "wrap", "progress": reports.append}
            return tva.deconvolve(volume, psf, max_iter=max_iter, backend=backend, **options)

        reports = []
        return np.array(count_operations(deconvolve_volume, 0)), len(reports)

    count_call(1)  # Uploads the filter taps.
    (one_stage, _), (stopped, stage_count) = count_call(1), count_call(None)
    launches, uploads, synchronisations = (stopped - one_stage) / (stage_count - 1)
    assert 0 < launches <= 145
    assert uploads <= 11
    assert synchronisations < 1
    assert one_stage[2] <= 13
