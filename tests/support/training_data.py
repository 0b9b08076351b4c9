"""Generated images and small architectures for the tests of the filter trainer."""

from tests.support.samples import make_blobs, make_cells

IMAGES = [make_blobs((40 + 3 * seed, 70 - 9 * seed), seed) for seed in range(6)]
SMALL_OPTIONS = {"layers": 3, "crop": 24, "batch": 4}
VOLUMES = [make_blobs((9 + seed, 30, 34), seed, size=(20, 3, 3)) for seed in range(6)]
STACK_OPTIONS = {
    "sigma": 20,
    "filters": 20,
    "size": 4,
    "layers": 2,
    "crop": (5, 14, 15),
    "batch": 2,
}
SCENES = [100 * make_cells((128, 128), seed) for seed in range(7)]
