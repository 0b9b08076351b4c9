import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

from tvarray.training.dataset import TrainingDataset


def test_dataset_mixes_pairs_and_synthetic_noise():
    clean = [np.zeros((20, 20)), np.full((20, 20), 6.0)]
    dataset = TrainingDataset.from_images(clean, [None, clean[1] + 3], [(1, 2), (3, 3)], None)
    targets, crops, sigma = dataset.sample_crops(200, (8, 9), np.random.default_rng(0))
    is_paired = targets[:, 0, 0, 0] == 2
    assert_array_equal(is_paired, sigma == 3)
    assert_array_equal(crops[is_paired], 3)
    assert crops[~is_paired].std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("shape", [(4, 5), (9, 3), (1, 12)])
def test_crops_cover_all_positions_and_orientations(shape, rng):
    image = np.arange(2 * 6 * 7.0).reshape(2, 6, 7)
    expected = set()
    for transposed in (image, image.mT):
        missing = np.maximum(np.subtract(shape, transposed.shape[1:]), 0)
        padded = np.pad(transposed, [(0, 0), *((0, n) for n in missing)], "reflect")
        for window in sliding_window_view(padded, (2, *shape)).reshape(-1, 2, *shape):
            expected |= {tuple(np.flip(window, axes).ravel()) for axes in ((), 1, 2, (1, 2))}
    crops = TrainingDataset.from_images([image], None, 1, 0).sample_crops(2000, shape, rng)[0]
    assert {tuple(crop.ravel()) for crop in crops} == expected
