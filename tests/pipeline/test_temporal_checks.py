import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import tvarray as tva
from tvarray.io.picture import Picture
from tvarray.pipeline.temporal_checks import measure_lost_traces, measure_mean_shift
from tvarray.plotting.comparison import save_comparison
from tvarray.plotting.time_series_row import RESULT_COLOUR
from tvarray.simulate.calcium import simulate_calcium


def test_mean_shift_has_closed_form(rng):
    noise, simulated = rng.normal(size=(2, 2, 1, 100, 48, 48))
    noise[1] += 0.2  # Two standard errors.
    noise[..., :5] = np.nan
    assert measure_mean_shift(noise, simulated) == pytest.approx([1, 5**0.5], rel=0.05)


def test_lost_traces_counts_regions_with_an_event(rng):
    noise, simulated = rng.normal(size=(2, 2, 1, 100, 24, 24))
    noise[1, 0, 50, :6, :12] += 1.5
    assert measure_lost_traces(noise, simulated) == pytest.approx([0, 2 / 16])


def test_assess_flags_blurred_mean_and_blurred_onsets():
    counts = simulate_calcium(400, 24, photons=5).counts
    result = tva.denoise(counts, time_axis=0)
    mean = result.mean(axis=0)
    results = [
        result,
        result - mean + ndimage.gaussian_filter(mean, 1),
        ndimage.gaussian_filter1d(result, 1, axis=0),
    ]
    sound, blurred, slow = (tva.assess(counts, x, time_axis=0) for x in results)
    assert sound.verdict == "sound"
    assert blurred.verdict == slow.verdict == "over-smoothed"
    assert blurred.mean_shift > 1.5 > slow.mean_shift
    assert slow.lost_trace_share > 0.05 > blurred.lost_trace_share


@pytest.mark.parametrize(("axes", "shape"), [("TYX", (20, 16, 16)), ("CTX", (2, 20, 16))])
def test_comparison_draws_traces(tmp_path, rng, axes, shape):
    image = Picture(rng.normal(size=shape), axes)
    save_comparison(tmp_path / "compare.png", image, image.data / 2, None)
    colours = {colour for _, colour in Image.open(tmp_path / "compare.png").getcolors(2**16)}
    assert tuple(bytes.fromhex(RESULT_COLOUR[1:])) in colours
