"""Fast, certified total-variation denoising, with learned weights and learned filters."""

from tvarray.api.adapt import adapt
from tvarray.api.assess import assess
from tvarray.api.deconvolve import deconvolve
from tvarray.api.denoise import denoise
from tvarray.api.files import read, write
from tvarray.api.inpaint import inpaint
from tvarray.api.noise import estimate_noise
from tvarray.api.operators import divergence, gradient, total_variation
from tvarray.api.psf import psf, psf_from_beads
from tvarray.api.restore import restore
from tvarray.api.train_filters import train_filters
from tvarray.api.train_weights import train_weights
from tvarray.api.tv import denoise_tv, solve_tv
from tvarray.backend import Backend, BackendUnavailableError, backends
from tvarray.inverse.diagnostics import DeconvolutionDiagnostics
from tvarray.io.picture import Picture
from tvarray.models.base import Model
from tvarray.models.filters.model import FilterModel
from tvarray.models.pretrained.loading import load_model
from tvarray.models.serialisation import ModelFileError
from tvarray.models.weights.base import WeightModel
from tvarray.noise.model import Noise
from tvarray.pipeline.assessment import Assessment
from tvarray.pipeline.tv_solution import Solution
from tvarray.progress import Progress
from tvarray.training.filters.trainer import DivergenceWarning
from tvarray.tv.solver import ConvergenceWarning

__all__ = [
    "Assessment",
    "Backend",
    "BackendUnavailableError",
    "ConvergenceWarning",
    "DeconvolutionDiagnostics",
    "DivergenceWarning",
    "FilterModel",
    "Model",
    "ModelFileError",
    "Noise",
    "Picture",
    "Progress",
    "Solution",
    "WeightModel",
    "adapt",
    "assess",
    "backends",
    "deconvolve",
    "denoise",
    "denoise_tv",
    "divergence",
    "estimate_noise",
    "gradient",
    "inpaint",
    "load_model",
    "psf",
    "psf_from_beads",
    "read",
    "restore",
    "solve_tv",
    "total_variation",
    "train_filters",
    "train_weights",
    "write",
]
