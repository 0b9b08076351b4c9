"""A fast estimate of a denoised image's error, on the host and without the estimator network."""

import math

import numpy as np

#: Number of blocks sampled. It gives the error to within a few per cent.
BLOCK_COUNT = 128
#: Median absolute deviation of the standard normal distribution.
NORMAL_MAD = 0.6745


def estimate_wiener_mse(noisy: np.ndarray, denoised: np.ndarray, block_shape: list[int]) -> float:
    """Estimate the MSE of `denoised` as that of the Wiener filter for its blockwise DCT spectra."""
    from scipy.fft import dctn

    axes = tuple(range(1, len(block_shape) + 1))
    block_shape = np.minimum(block_shape, denoised.shape).tolist()
    noisy_dct, denoised_dct = (
        dctn(_sample_blocks(image, block_shape), axes=axes, norm="ortho")
        for image in (noisy, denoised)
    )
    high_pass = noisy_dct[:, *(slice(side // 2, None) for side in block_shape)]
    # The MAD underestimates correlated or sparse noise; the residual does so after weak smoothing.
    mad_variance = (np.median(abs(high_pass)) / NORMAL_MAD) ** 2
    variance = max(mad_variance, np.mean((noisy_dct - denoised_dct) ** 2))
    power = denoised_dct**2
    return float(np.mean(variance * power / (power + variance))) if variance else 0.0


def _sample_blocks(image: np.ndarray, block_shape: list[int]) -> np.ndarray:
    """Return up to `BLOCK_COUNT` disjoint blocks, stacked along a new first axis."""
    windows = np.lib.stride_tricks.sliding_window_view(image, block_shape)
    blocks = windows[tuple(slice(None, None, side) for side in block_shape)]
    counts = blocks.shape[: image.ndim]
    indices = np.random.default_rng(0).permutation(math.prod(counts))[:BLOCK_COUNT]
    return np.nan_to_num(blocks[np.unravel_index(indices, counts)].astype(float))
