"""The network that predicts a noise model from block features.

It refines an estimate iteratively, like expectation–maximisation. In each iteration, every block
compares its band energies with those of the current estimate, and attention pools the blocks that
contain only noise. Pooling over the image updates the spectrum; over each intensity knot ("range"
in the layer names), the variance curve; and over each spatial knot ("cell"), the sigma map. Each
knot then sends a message back to its blocks.

The same code runs inference on any array library, and training under PyTorch.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from tvarray.arrays import build_dct_matrix
from tvarray.arrays.activations import apply_relu, apply_sigmoid
from tvarray.backend import Array, Backend, get_cached_constant, get_namespace
from tvarray.noise.estimator.features import (
    BAND_COUNT,
    BAND_STARTS,
    STATISTIC_COUNT,
    SUMMARY_COUNT,
    build_band_pooling,
)
from tvarray.noise.estimator.sampling import BLOCK
from tvarray.noise.estimator.texture_features import build_floor_pooling, build_windowed_dct

#: Frequencies of the predicted spectrum along each axis, in cycles per pixel.
FREQUENCIES = np.array(
    [0, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 5 / 16, 3 / 8, 7 / 16, 1 / 2]
)
#: Trapezoidal quadrature weights of `FREQUENCIES`, in 1-D and in 2-D.
BIN_WIDTHS = np.convolve(np.diff(FREQUENCIES), [1, 1])
BIN_AREAS = np.outer(BIN_WIDTHS, BIN_WIDTHS).ravel()
#: Sizes of the hidden states of a block, a knot and the image.
BLOCK_DIM, KNOT_DIM, IMAGE_DIM, HEAD_COUNT = 48, 64, 128, 4
#: Layer prefix of each iteration. Those after the first share their weights.
ITERATIONS = ("first", "later", "later")
#: Per-image outputs other than the spectrum: in each iteration, and at the end.
SCALAR_COUNT, LOGIT_COUNT = 2, 8

#: (inputs, outputs) of each linear layer, by its key in the weights file.
LAYER_SHAPES = {
    "embed": (STATISTIC_COUNT, BLOCK_DIM),
    "summary": (SUMMARY_COUNT, IMAGE_DIM),
    **{
        f"{prefix}.{name}": shape
        for prefix in dict.fromkeys(ITERATIONS)
        for name, shape in {
            "excess": (2 * BAND_COUNT, BLOCK_DIM),
            "block_in": (BLOCK_DIM, BLOCK_DIM),
            "block_out": (BLOCK_DIM, BLOCK_DIM),
            "attend": (BLOCK_DIM, 1 + HEAD_COUNT),
            "spectra": (HEAD_COUNT * (BLOCK_DIM + 2 * BAND_COUNT + 1), IMAGE_DIM),
            "deep_in": (IMAGE_DIM, IMAGE_DIM),
            "deep_out": (IMAGE_DIM, IMAGE_DIM),
            "context": (IMAGE_DIM, 2 * KNOT_DIM),
            "range_in": (BLOCK_DIM + 3, KNOT_DIM),
            "cell_in": (BLOCK_DIM + 3, KNOT_DIM),
            "range_out": (KNOT_DIM, BLOCK_DIM + 2),
            "cell_out": (KNOT_DIM, BLOCK_DIM + 2),
            "level": (BLOCK_DIM, 1),
            "groups": (2 * KNOT_DIM, IMAGE_DIM),
            "spectrum_out": (IMAGE_DIM, SCALAR_COUNT + len(BIN_AREAS)),
        }.items()
    },
    "line_out": (KNOT_DIM, 2),
    "verdicts_out": (IMAGE_DIM, LOGIT_COUNT),
}


class Prediction(NamedTuple):
    """The network's output. The first three fields are additive terms of the log variance.

    Attributes
    ----------
    curve : (images, intensity knots), in units of `BlockFeatures.scale` squared
    field : (images, spatial knots)
    spectrum : (images, frequencies²)
    correlation : (images,), between adjacent planes
    clean : (images,), the logit that the image is noise-free
    masked : (images,), the logit that its constant regions are masks, not zero photon counts
    spiky : (images,), the logit that it has hot or dead pixels
    dark_tail, bright_tail : (images,), the logits that its noise has a heavy tail on that side
    """

    curve: Array
    field: Array
    spectrum: Array
    correlation: Array
    clean: Array
    masked: Array
    spiky: Array
    dark_tail: Array
    bright_tail: Array


def build_frequency_interpolation(frequencies: np.ndarray) -> np.ndarray:
    """Return the matrix that interpolates linearly from `FREQUENCIES` to `frequencies`."""
    columns = [np.interp(frequencies, FREQUENCIES, row) for row in np.eye(len(FREQUENCIES))]
    return np.stack(columns, axis=1, dtype=np.float32)


def get_fixed_weights(like: Array) -> dict[str, Array]:
    """Return the weights of `run_network` that are not learned."""
    return {
        "response": get_cached_constant(_build_band_response, like),
        "areas": get_cached_constant(BIN_AREAS.copy, like),
    }


def run_network(
    backend: Backend,
    weights: Mapping[str, Array],
    values: Array,
    intensity_weights: Array,
    knot_positions: Array,
    spatial_weights: Array,
) -> Prediction:
    """The arrays are the like-named attributes of `BlockFeatures` and `PatchSampler`."""
    xp, matmul, image_count = get_namespace(values), backend.matmul, values.shape[0]

    def apply_layer(name: str, inputs: Array) -> Array:
        # Row 0 is the bias. A 2-D image lacks the last inputs, which compare planes.
        return matmul(inputs, weights[name][1 : 1 + inputs.shape[-1], :]) + weights[name][0, :]

    def apply_residual_mlp(name: str, inputs: Array) -> Array:
        return inputs + apply_layer(f"{name}_out", apply_relu(apply_layer(f"{name}_in", inputs)))

    def update_knots(
        prefix: str, kind: str, membership: Array, estimate: Array, context: Array
    ) -> tuple[Array, Array, Array]:
        """Return each knot's new estimate, its hidden state, and its message to its blocks."""
        total = matmul(membership.mT, knot_attention) + 1e-6
        count = xp.sum(membership, axis=-2)[..., None] + 0.1 + 0 * total
        mean = matmul(membership.mT, attended) / total
        centred = estimate - xp.mean(estimate, axis=1, keepdims=True)
        inputs = [mean, xp.log(total / count) / 3, xp.log(count) / 3 - 1, centred[..., None]]
        hidden = apply_layer(f"{prefix}.{kind}_in", xp.concat(inputs, axis=-1))
        hidden = apply_relu(hidden + context[:, None, :])
        output = apply_layer(f"{prefix}.{kind}_out", hidden)
        gate = apply_sigmoid(output[..., 1])
        step = output[..., 0] + gate * apply_layer(f"{prefix}.level", mean)[..., 0]
        return estimate + step, hidden, output[..., 2:]

    log_amplitudes = values[..., STATISTIC_COUNT:] + 1.5 * values[..., :1]
    state = apply_layer("embed", values[..., :STATISTIC_COUNT])
    summary = values[:, 0, STATISTIC_COUNT - SUMMARY_COUNT : STATISTIC_COUNT]
    image_state = apply_layer("summary", summary)
    curve, field = xp.zeros_like(knot_positions), 0 * values[:, 0, :1] * spatial_weights[0, :]
    # log_ratio is log(1 − correlation), the relative variance of the difference between planes.
    spectrum, log_ratio = 0 * values[:, 0, :1] * weights["areas"], 0 * values[:, 0, :1]
    messages: list[tuple[Array, Array]] = []
    for prefix in ITERATIONS:
        bands, previous_ratio = xp.log(matmul(xp.exp(spectrum), weights["response"])), log_ratio
        bands = xp.concat([bands, bands + previous_ratio], axis=1)
        bands = bands[:, None, : log_amplitudes.shape[-1]]
        variance = matmul(intensity_weights, curve[..., None])
        variance = variance + matmul(field, spatial_weights.mT)[..., None]
        excess = xp.clip(log_amplitudes - variance / 2 - bands / 2, -4.0, 4.0)
        state = state + apply_layer(f"{prefix}.excess", excess)
        for membership, message in messages:
            state = state + matmul(membership, message)
        state = apply_residual_mlp(f"{prefix}.block", state)
        attention = _apply_bounded_exp(apply_layer(f"{prefix}.attend", state))

        heads = attention[..., 1:].mT
        totals = xp.sum(heads, axis=-1, keepdims=True)
        pooled = [xp.log(totals / state.shape[1]) / 3, matmul(heads, state) / totals]
        spectra = xp.concat([*pooled, matmul(heads, excess) / totals], axis=-1).mT
        spectra = xp.reshape(spectra, (image_count, -1))
        image_state = image_state + apply_layer(f"{prefix}.spectra", spectra)
        image_state = apply_residual_mlp(f"{prefix}.deep", image_state)

        knot_attention, context = attention[..., :1], apply_layer(f"{prefix}.context", image_state)
        attended = knot_attention * state
        curve, curve_state, curve_message = update_knots(
            prefix, "range", intensity_weights, curve, context[:, :KNOT_DIM]
        )
        field, field_state, field_message = update_knots(
            prefix, "cell", spatial_weights, field, context[:, KNOT_DIM:]
        )
        knot_means = xp.concat([xp.mean(curve_state, axis=1), xp.mean(field_state, axis=1)], axis=1)
        image_state = image_state + apply_layer(f"{prefix}.groups", knot_means)
        messages = [(intensity_weights, curve_message), (spatial_weights, field_message)]
        step = apply_layer(f"{prefix}.spectrum_out", image_state)
        curve, log_ratio = curve + step[:, :1], log_ratio + step[:, 1:SCALAR_COUNT]
        field = field - xp.mean(field, axis=1, keepdims=True)
        spectrum = xp.clip(spectrum + step[:, SCALAR_COUNT:], -20.0, 20.0)

    log_ratio = xp.clip(log_ratio[:, 0], -3.0, 1.0)
    if excess.shape[-1] > BAND_COUNT:  # The observed difference between planes bounds its noise.
        ratios = xp.exp(2 * excess[..., BAND_COUNT : BAND_COUNT + len(BAND_STARTS[BLOCK]) ** 2 - 1])
        ratios = xp.mean(ratios, axis=-1)
        static = knot_attention[..., 0] / (1 + ratios) ** 4  # Discount blocks whose scene changes.
        mean_ratio = xp.sum(static * ratios, axis=1) / xp.sum(static, axis=1)
        bound = xp.log(mean_ratio) + previous_ratio[:, 0]
        log_ratio = xp.where(log_ratio < -0.1, xp.minimum(log_ratio, bound), log_ratio)

    # Gates let the noise be exactly white, uniform or signal-independent, which is common.
    logits = apply_layer("verdicts_out", image_state)
    spectrum_gate, field_gate, curve_gate = (apply_sigmoid(logits[:, i, None]) for i in range(3))
    # For an affine variance, as of photon noise, the most confident knots determine the others.
    line = apply_layer("line_out", curve_state)
    confidence, line_gate = _apply_bounded_exp(line[..., 0]), apply_sigmoid(line[..., 1])
    curve = curve + line_gate * (_fit_log_line(knot_positions, curve, confidence) - curve)
    curve_mean = xp.sum(confidence * curve, axis=1, keepdims=True)
    curve_mean = curve_mean / xp.sum(confidence, axis=1, keepdims=True)
    spectrum_mean = matmul(spectrum, weights["areas"])[:, None]
    spectrum = spectrum_gate * (spectrum - spectrum_mean)
    log_power = xp.log(matmul(xp.exp(spectrum), weights["areas"]))[:, None]
    return Prediction(
        curve_mean + curve_gate * (curve - curve_mean) + spectrum_mean + log_power,
        field_gate * field,
        spectrum - log_power,
        1 - xp.exp(log_ratio),
        *(logits[:, index] for index in range(3, LOGIT_COUNT)),
    )


def _apply_bounded_exp(inputs: Array) -> Array:
    xp = get_namespace(inputs)
    return xp.exp(8 * xp.tanh(inputs / 8))


@cache
def _build_band_response() -> np.ndarray:
    """Return the matrix from a power spectrum to band energies, including spectral leakage."""
    frequencies, responses = (np.arange(512) + 0.5) / 1024, []
    interpolation = build_frequency_interpolation(frequencies)
    transforms = [(build_dct_matrix(side), build_band_pooling(side)) for side in BAND_STARTS]
    for dct, pooling in [*transforms, (build_windowed_dct(), build_floor_pooling())]:
        waves = np.exp(2j * np.pi * np.outer(np.arange(len(dct)), frequencies))
        response = np.abs(dct @ waves) ** 2 @ interpolation / len(frequencies)
        responses.append(np.kron(response, response).T @ pooling)
    return np.concatenate(responses, axis=1)


def _fit_log_line(positions: Array, logs: Array, confidence: Array) -> Array:
    """Fit a non-decreasing line to ``exp(logs)`` by relative error, and return its logarithm."""
    xp = get_namespace(logs)

    def average_knots(values: Array) -> Array:
        return xp.sum(weights * values, axis=1, keepdims=True)

    log_mean = xp.mean(logs, axis=1, keepdims=True)
    values = xp.exp(xp.clip(logs - log_mean, -10, 10))
    weights = confidence / values**2
    weights = weights / xp.sum(weights, axis=1, keepdims=True)
    offsets = positions - average_knots(positions)
    slope = xp.clip(average_knots(offsets * values) / (average_knots(offsets**2) + 1e-9), 0, None)
    return log_mean + xp.log(xp.maximum(average_knots(values) + slope * offsets, 0.05 * values))
