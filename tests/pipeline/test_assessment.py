"""`assess`, checked against ground truth."""

import csv
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import tvarray as tva
from tests.support.cli import run_cli
from tests.support.samples import (
    add_noise,
    compute_rms,
    load_astronaut,
    load_camera,
    make_cells,
)
from tvarray.backend import to_host

CLEAN = load_camera(192)
IMAGE = add_noise(CLEAN, 20)
DENOISERS_BY_VERDICT = {
    "sound": tva.denoise,
    "over-smoothed": lambda image: ndimage.gaussian_filter(image, 4),
    "under-smoothed": lambda image: image,
}


def compute_deviation_db(assessment, error):
    return abs(20 * np.log10(assessment.error / compute_rms(error)))


@pytest.mark.parametrize("verdict", DENOISERS_BY_VERDICT)
@pytest.mark.parametrize("noise", ["white", "photons", "correlated"])
def test_error_is_within_1_db_and_verdict_is_correct(rng, noise, verdict):
    image = {
        "white": IMAGE,
        "photons": 4.0 * rng.poisson(CLEAN / 4),
        "correlated": CLEAN + ndimage.gaussian_filter(rng.normal(0, 35, CLEAN.shape), 0.7),
    }[noise]
    result = DENOISERS_BY_VERDICT[verdict](image)
    assessment = tva.assess(image, result)
    assert compute_deviation_db(assessment, result - CLEAN) < 1
    assert (assessment.verdict, assessment.looks_like_noise) == (verdict, verdict == "sound")
    assert str(assessment).startswith(verdict)


def test_repeat_gives_unbiased_error_for_unmodelled_noise(rng):
    def record_image():
        image = CLEAN + rng.normal(0, 5, CLEAN.shape)
        return image + rng.laplace(0, 8, (48, 48)).repeat(4, 0).repeat(4, 1)

    image = record_image()
    result = ndimage.gaussian_filter(image, 1)
    assessment = tva.assess(image, result, repeat=record_image())
    assert assessment.unbiased
    assert compute_deviation_db(assessment, result - CLEAN) < 0.3


def test_lost_map_marks_only_erased_spot():
    background, spot = 50 * make_cells((128, 128)), np.zeros((128, 128))
    spot[40, 90] = 600
    image = add_noise(background + ndimage.gaussian_filter(spot, 1.5), 10)
    lost = tva.assess(image, background).lost
    assert lost[40, 90] > 5
    lost[32:49, 82:99] = 0
    assert lost.max() < 5.5


def test_batch_has_metrics_per_item(library):
    clean = np.stack([load_astronaut(64)] * 2)
    noisy = add_noise(clean, 15)
    noisy[0, 5, 5] = np.nan
    image, result = library.array(noisy), library.array(np.stack([clean[0], noisy[1]]))
    assessment = tva.assess(image, result, sigma=15, axes=(1, 2), channel_axis=-1)
    assert assessment.under_smoothed.tolist() == [False, True]
    assert assessment.error[1] == pytest.approx(15, rel=0.05)
    assert (type(assessment.lost), assessment.lost.shape) == (type(image), noisy.shape)
    assert np.isfinite(to_host(assessment.lost)).all()


def test_constant_image_has_zero_error_and_is_uncertain():
    assessment = tva.assess(np.ones((20, 20)), np.ones((20, 20)))
    assert (assessment.error, assessment.verdict) == (pytest.approx(0), "uncertain")


@pytest.mark.parametrize("has_repeat", [False, True])
def test_masked_pixels_do_not_affect_assessment(rng, has_repeat):
    image, repeat = rng.normal(load_camera(64), 20, (2, 64, 64))
    arrays = image, ndimage.gaussian_filter(image, 1), repeat
    mask = np.hypot(*np.indices(image.shape) - 32) > 30
    descriptions = set()
    for fill_value, argument in (np.nan, None), (-3e38, None), (7, mask), (np.inf, mask):
        image, result, repeat = (np.where(mask, fill_value, x) for x in arrays)
        repeat = repeat if has_repeat else None
        descriptions.add(str(tva.assess(image, result, mask=argument, repeat=repeat, sigma=20)))
    assert len(descriptions) == 1
    assert "worse" not in descriptions.pop()


def test_assess_rejects_mismatched_shape():
    with pytest.raises(ValueError, match="image's shape"):
        tva.assess(IMAGE, IMAGE[1:])


@pytest.mark.usefixtures("temporary_working_directory")
def test_cli_report_and_comparison_include_assessment():
    frames = add_noise(np.stack([CLEAN] * 8), 20)
    tifffile.imwrite("in.tif", frames, imagej=True, metadata={"axes": "TYX"})
    output = run_cli("denoise in.tif out.tif --weight 200 --report r.csv --compare c.png")
    assert "over-smoothed" in output
    with Path("r.csv").open() as stream:
        (row,) = csv.DictReader(stream)
    error = compute_rms(tifffile.imread("out.tif") - CLEAN)
    assert (row["verdict"], float(row["rms_error"])) == ("over-smoothed", pytest.approx(error, 0.1))
    comparison = np.asarray(Image.open("c.png")).astype(int)
    assert comparison.shape[0] > 4 * 384  # One row for each of three frames, and a zoomed row.
    assert np.mean(comparison[:, -384:, 0] > comparison[:, -384:, 1] + 100) > 0.05
