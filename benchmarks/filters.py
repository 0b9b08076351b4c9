"""Speed of the filter models, compared with the same network in PyTorch, DnCNN and BM3D."""

import time
from functools import partial
from itertools import pairwise

import click
import numpy as np
import skimage.data
import torch
from torch.nn.functional import conv2d, conv_transpose2d, pad

import tvarray as tva
from common import (
    device_option,
    format_duration,
    load_array_library,
    measure_seconds,
    print_hardware,
    print_header,
    print_row,
)

SIGMA = 25
WARM_UP_STEPS = 20


def apply_torch_network(weights, noisy):
    """Apply the gated network in PyTorch to an image with zero mean and sigma 1."""
    padded = image = pad(noisy, (3,) * 4, "reflect")
    dual, activity = 0, None
    for layer, threshold in enumerate(weights["threshold"]):
        preactivation = dual + conv2d(image, weights["analysis"][layer])
        limit = threshold[:, None, None]
        new_activity = conv2d(preactivation.abs(), weights["gather"][layer, ..., None, None])
        if activity is not None:
            activity = conv_transpose2d(activity, weights["blur"][layer], padding=1)
            gate_input = conv2d(activity, weights["spread"][layer, ..., None, None])
            limit = limit * (1 + gate_input * (1 + gate_input * gate_input).rsqrt())
            new_activity = new_activity + activity
        dual, activity = preactivation.clamp(-limit, limit), new_activity
        image = padded - conv_transpose2d(dual, weights["synthesis"][layer])
    return image[..., 3:-3, 3:-3]


def build_dncnn():
    """Return DnCNN's 17 layers with batch normalisation folded in. The weights are random."""
    modules = []
    for in_channels, out_channels in pairwise([1, *[64] * 16, 1]):
        modules += [torch.nn.Conv2d(in_channels, out_channels, 3, padding=1), torch.nn.ReLU(True)]
    return torch.nn.Sequential(*modules[:-1])


def load_torch_weights(device):
    arrays = tva.load_model("filters-small").network.arrays
    return {name: torch.tensor(a, device=device, requires_grad=True) for name, a in arrays.items()}


def print_comparison(task, seconds, peer_seconds):
    """Print one row for each entry of `peer_seconds`, with tvarray's time in the first."""
    cells = task, format_duration(seconds)
    for name, value in peer_seconds.items():
        print_row(*cells, f"{name}: {format_duration(value)}", f"**{value / seconds:.1f}×**")
        cells = "", ""


@torch.no_grad()
def benchmark_inference(xp, device):
    side = 512 if xp is np else 2048
    clean = np.tile(skimage.data.camera(), (side // 512,) * 2)
    noisy = np.random.default_rng(0).normal(clean, SIGMA).astype(np.float32)
    tensor = torch.tensor((noisy - noisy.mean()) / SIGMA, device=device)[None, None]
    denoise = partial(tva.denoise, xp.asarray(noisy), sigma=SIGMA)
    time_call = partial(measure_seconds, budget=2, xp=xp)

    run_torch = partial(apply_torch_network, load_torch_weights(device), tensor)
    torch_result = xp.asarray(SIGMA * run_torch().cpu().numpy() + noisy.mean())
    assert abs(torch_result - denoise(model="filters-small")).max() < 0.5
    seconds = time_call(partial(denoise, model="filters-small"))
    print_comparison(f"`filters-small`, {side}×{side}", seconds, {"PyTorch": time_call(run_torch)})

    seconds = time_call(partial(denoise, model="filters-large"))
    dtype = torch.float32 if xp is np else torch.float16
    dncnn = build_dncnn().to(device, dtype, memory_format=torch.channels_last)
    peer_seconds = {"DnCNN": time_call(lambda: dncnn(tensor.to(dtype)))}
    if xp is np:
        from bm3d import bm3d

        peer_seconds["BM3D"] = time_call(partial(bm3d, noisy, SIGMA), budget=0, warm_up=False)
    else:
        import bm3d_triton

        normalised = torch.tensor(noisy / 255, device=device)[None, None]
        run_bm3d = partial(bm3d_triton.denoise, normalised, sigma=SIGMA / 255)
        peer_seconds["bm3d-triton"] = time_call(run_bm3d, budget=1)
    print_comparison(f"`filters-large`, {side}×{side}", seconds, peer_seconds)


def benchmark_training(xp, device):
    """Time one training step. PyTorch's crops are already on its device."""
    timestamps = []
    tva.train_filters(
        [xp.asarray(skimage.data.camera())],
        sigma=SIGMA,
        batch=16,
        crop=64,
        steps=100 if xp is np else 1000,
        progress=lambda _: timestamps.append(time.perf_counter()),
    )
    seconds = np.diff(timestamps[WARM_UP_STEPS:]).mean()

    weights = load_torch_weights(device)
    optimiser = torch.optim.Adam(weights.values(), fused=True, capturable=xp is not np)
    crops = torch.randn(16, 1, 64, 64, device=device)

    def run_step():
        optimiser.zero_grad()
        result = apply_torch_network(weights, crops + torch.randn_like(crops))
        (result - crops).square().mean().backward()
        optimiser.step()

    if xp is np:
        peer_name, peer = "PyTorch", run_step
    else:
        peer_name, peer = "PyTorch as a CUDA graph", capture_graph(run_step).replay
    peer_seconds = {peer_name: measure_seconds(peer, budget=2, xp=xp)}
    print_comparison("Training step, 16 crops of 64×64", seconds, peer_seconds)


def benchmark_autograd(xp, device):
    """Time the forward and backward pass of `filters-large` on a tensor, against its inference."""
    model = tva.load_model("filters-large")
    module, image = model.to_torch().to(device), torch.randn(1, 1, 512, 512, device=device)
    time_call = partial(measure_seconds, budget=2, xp=xp)
    inference_seconds = time_call(partial(model, image, 1.0))

    def run_passes(denoiser):
        denoiser(image.clone().requires_grad_(), 1.0).square().sum().backward()

    print_header("Gradient of `filters-large`, 512×512", "Time", "Relative to inference")
    for name, denoiser in {"Image": model, "Image and weights": module}.items():
        seconds = time_call(partial(run_passes, denoiser))
        print_row(name, format_duration(seconds), f"{seconds / inference_seconds:.1f}×")


def capture_graph(function):
    # PyTorch requires warm-up calls on a side stream before a capture.
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


@click.command(help=__doc__)
@device_option
@click.option("--autograd", is_flag=True, help="Time only the gradients under PyTorch.")
def main(device, autograd):
    xp = load_array_library(device)
    print_hardware(xp)
    torch.backends.cudnn.benchmark = True
    if not autograd:
        print_header("Task", "tvarray", "Peer", "Ratio")
        benchmark_inference(xp, device)
        benchmark_training(xp, device)
    benchmark_autograd(xp, device)


if __name__ == "__main__":
    main()
