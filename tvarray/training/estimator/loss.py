"""The estimator's loss: the error of its noise model, and of the image that it would denoise."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from tvarray.noise.estimator.features import build_band_pooling, compute_block_variance
from tvarray.noise.estimator.network import BIN_AREAS, BIN_WIDTHS, Prediction, get_fixed_weights
from tvarray.noise.estimator.sampling import BLOCK
from tvarray.simulate.random_fields import Shape
from tvarray.training.estimator.dataset import Example, get_sampler

#: Maximum asymmetry of the loss. Overestimation is harmful at high SNR, where it removes detail,
#: and underestimation at low SNR.
ASYMMETRY = 0.75
#: Weight of the squared overestimate. The cost of an underestimate is concave instead, so that the
#: estimator keeps a component that may be either noise or signal.
SQUARED_ERROR_WEIGHT = 0.35
#: Fractions of the mean variance and of the mean power below which noise is negligible.
VARIANCE_FLOOR, POWER_FLOOR = 0.003, 0.02
#: Weights of the log error of the denoised result, and of its excess over the input's.
RESULT_WEIGHT, HARM_WEIGHT = 1.0, 5.0
#: The fraction of the noise that remains in a flat region, however well it is estimated.
RESIDUAL_NOISE = 0.02
#: A trained denoiser allows for the scatter of a block's energy. Without this margin in its model,
#: the loss would reward overestimating sigma instead.
THRESHOLD_RATIO = 1.06


def compute_loss(
    prediction: Prediction, target: Example, grid: Shape, spatial_weights: Tensor
) -> Tensor:
    """Sum the errors of the flags, the result, and the log variance by intensity, cell and band."""
    valid = target.is_valid[..., None]
    count = valid.sum(1, keepdim=True)
    floor = VARIANCE_FLOOR * (target.variance[..., None] * valid).sum(1, True) / (count + 1e-6)
    curve = target.intensity_weights @ prediction.curve.exp()[..., None]
    variance = curve * (spatial_weights @ prediction.field[..., None]).exp()
    ratios = valid * (target.variance[..., None] + floor) / (variance + floor + 1e-9)
    noise_fraction = (target.variance / compute_block_variance(target.values)).clamp(max=1)
    noise_fraction = noise_fraction[..., None] * valid
    asymmetry = ASYMMETRY * (1 - 1.3 * noise_fraction.sum(1) / (count[:, 0] + 1e-6))

    def compute_knot_errors(membership: Tensor) -> tuple[Tensor, Tensor]:
        # Average over each knot's blocks, since one block's variance is too noisy a label.
        sizes = membership.mT @ valid
        return -((membership.mT @ ratios + 1e-3) / (sizes + 1e-3)).log(), sizes.sqrt()

    def compute_cost(errors: Tensor, weights: Tensor) -> Tensor:
        errors, weights = errors.flatten(1), weights.flatten(1)
        excess, deficit = errors.relu(), 3 * ((-errors).relu() / 3).log1p()
        costs = (1 + asymmetry + SQUARED_ERROR_WEIGHT * excess) * excess + (1 - asymmetry) * deficit
        return ((costs * weights).sum(1) / (weights.sum(1) + 1e-6)).mean()

    loss = compute_cost(*compute_knot_errors(target.intensity_weights))
    loss += compute_cost(*compute_knot_errors(spatial_weights))
    loss += 0.2 * prediction.field.abs().mean() + 0.015 * prediction.curve.diff().abs().mean()
    loss += 0.2 * binary_cross_entropy_with_logits(prediction.clean, target.clean)
    loss += 0.2 * binary_cross_entropy_with_logits(prediction.masked, target.masked)
    loss += 0.1 * binary_cross_entropy_with_logits(prediction.spiky, target.spiky)
    loss += 0.1 * binary_cross_entropy_with_logits(prediction.dark_tail, target.dark_tail)
    loss += 0.1 * binary_cross_entropy_with_logits(prediction.bright_tail, target.bright_tail)
    result_error = compute_result_error(prediction, target, variance)
    loss += (RESULT_WEIGHT * result_error + HARM_WEIGHT * result_error.relu()).mean()
    if len(grid) == 3:  # Most labels are 0, so an L1 loss alone would always predict 0.
        error = prediction.correlation - target.correlation
        loss += (error.abs() / 2 + 8 * error**2).mean()
    area = variance.new_tensor(BIN_AREAS)
    power = (prediction.spectrum + compute_knot_errors(torch.ones_like(valid))[0][:, 0]).exp()
    errors = ((power + POWER_FLOOR) / (target.spectrum + POWER_FLOOR)).log()
    # Discount bins with few DCT coefficients, whose log power is biased low.
    sizes = area * math.prod(grid) * (len(BIN_WIDTHS) if get_sampler(grid).is_folded else 1)
    return loss + 2 * compute_cost(errors, area**0.35 * sizes / (sizes + 8) * (count[:, 0] > 0))


def compute_result_error(prediction: Prediction, target: Example, variance: Tensor) -> Tensor:
    """Return each image's log MSE after denoising, relative to its MSE before.

    The denoiser is modelled by a Wiener filter on the bands of each block, which takes any energy
    above the predicted noise for signal. `variance` is that prediction, (images, blocks, 1).
    """
    response = get_fixed_weights(variance)["response"][:, : target.signal.shape[-1]]
    band_sizes = variance.new_tensor((build_band_pooling(BLOCK) > 0).sum(axis=0))
    weights = target.is_valid[..., None] * band_sizes
    assumed = variance * (prediction.spectrum.exp() @ response)[:, None]
    noise = target.variance[..., None] * (target.spectrum @ response)[:, None]
    signal = target.signal.exp()
    gain = softplus(1 - THRESHOLD_RATIO * assumed / (signal + noise + 1e-9), beta=12).clamp(max=1)
    error = (1 - gain) ** 2 * signal + (gain**2 + RESIDUAL_NOISE * (1 - gain)) * noise
    return (((weights * error).sum((1, 2)) + 1e-9) / ((weights * noise).sum((1, 2)) + 1e-9)).log()
