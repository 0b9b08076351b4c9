"""MRI from a quarter of k-space, with the operator as a pair of functions on complex images."""

import numpy as np
from skimage import data, transform

import tvarray as tva

SIDE = 128
rng = np.random.default_rng(0)
phase = np.exp(1j * np.linspace(-1, 1, SIDE))
phantom = phase * transform.resize(data.shepp_logan_phantom(), (SIDE, SIDE), order=0)

frequency = np.hypot.outer(*[np.fft.fftfreq(SIDE)] * 2)
sampled = rng.random(phantom.shape) < 0.12 + np.exp(-((frequency / 0.22) ** 2))


def sample_k_space(image):
    return np.fft.fft2(image, norm="ortho")[sampled]


def reconstruct_zero_filled(samples):
    spectrum = np.zeros(sampled.shape, complex)
    spectrum[sampled] = samples
    return np.fft.ifft2(spectrum, norm="ortho")


samples = sample_k_space(phantom) + rng.normal(0, 0.01, (sampled.sum(), 2)) @ [1, 1j]
operator = sample_k_space, reconstruct_zero_filled
result = tva.restore(samples, operator, shape=phantom.shape, sigma=0.01)

zero_filled = reconstruct_zero_filled(samples)
errors = [np.sqrt(np.mean(abs(image - phantom) ** 2)) for image in (zero_filled, result)]
print("RMS error of zero filling: {:.3f}, and with the learned prior: {:.3f}".format(*errors))
