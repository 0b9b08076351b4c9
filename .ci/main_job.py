"""The most common calls, checked against the ground truth, with whichever extras are installed."""

import contextlib
import tempfile
from importlib.util import find_spec

import numpy as np
from scipy import ndimage

import tvarray as tva
from tvarray.cli import main

rng = np.random.default_rng(0)
clean = 40.0 + 100 * (ndimage.gaussian_filter(rng.normal(size=(12, 64, 80)), 4) > 0)
counts = rng.poisson(clean).astype(np.uint16)


def assert_denoised(result, truth, max_error_ratio):
    assert np.std(np.squeeze(result) - truth) < max_error_ratio * np.std(counts - clean)


plane = np.float32(counts[0])
exact = tva.solve_tv(plane, 8, backend="portable", tol=1e-3)
fast = tva.solve_tv(plane, 8)
assert fast.backend == "numpy"
assert np.std(fast.image - exact.image) <= fast.error_bound + exact.error_bound
blurred = rng.poisson(ndimage.uniform_filter(clean[0], 3)).astype(np.uint16)
sharp = tva.deconvolve(blurred, np.ones((3, 3)))
assert np.std(sharp - clean[0]) < 0.9 * np.std(blurred - clean[0])
assert tva.assess(plane, tva.denoise(plane)).verdict == "sound"

extensions = [".ome.tif", ".nii.gz", ".npy"]
extensions += [".ome.zarr"] * bool(find_spec("zarr")) + [".mrc", ".h5"] * bool(find_spec("mrcfile"))
with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
    for extension in extensions:
        tva.write(f"in{extension}", counts, axes="ZYX", spacing=(0.2, 0.1, 0.1))
        main(
            ["denoise", f"in{extension}", f"out{extension}", "--device", "cpu"],
            standalone_mode=False,
        )
        assert_denoised(tva.read(f"out{extension}").reorder_axes("ZYX").data, clean, 0.5)
    tva.write("in.png", counts[0].astype(np.uint8))
    main(["denoise", "in.png", "out.jpg", "--compare", "c.png"], standalone_mode=False)
    assert_denoised(tva.read("out.jpg").data, clean[0], 0.6)
    if find_spec("dask"):
        import dask.array as da

        assert_denoised(tva.denoise_tv(da.from_array(counts, 32), 8).compute(), clean, 0.6)
print("The main job works.")
