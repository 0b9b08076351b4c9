"""The rules that all public functions share, tested for each function and array library."""

import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tvarray as tva
from tests.support import requirements
from tests.support.samples import add_noise, make_blobs
from tvarray.backend import to_host
from tvarray_numpy.backend import NumpyBackend

#: Two items with two channels each.
IMAGES = add_noise(100 + make_blobs((2, 18, 20, 2), size=(0, 3, 3, 0)), 10)
AXES = {"axes": (1, 2), "channel_axis": 3}
NETWORK = requirements.RELEASED_MODELS / "v1-gated.npz"


@dataclass(frozen=True)
class FunctionCase:
    """``function(image, **options)``, and the space-separated `features` that it supports.

    A feature is a parameter name, "dask", "nan" (NaN marks missing pixels), "checks_values" (it
    rejects infinity), "inverse" (an inverse problem) or "couples_items" (a batch is one problem).
    """

    function: Callable
    features: str

    def __call__(self, library, image=IMAGES, **options):
        if library.backend and "backend" in self.features:
            options["backend"] = library.backend
        result = self.function(library.array(image), **AXES | options)
        return to_host(result.compute() if hasattr(result, "compute") else result)


def count_spatial_axes(image, axes=None, channel_axis=None, **_):
    return len(axes or range(image.ndim - (channel_axis is not None)))


def add_inverse_defaults(options):
    prior = {} if "weight" in options else {"sigma": 10, "model": "tv"}
    return {"tol": None, "max_iter": 3} | prior | options


def call_deconvolve(image, **options):
    options = add_inverse_defaults(options)
    return tva.deconvolve(image, np.ones((3,) * count_spatial_axes(image, **options)), **options)


def call_inpaint(image, **options):
    mask = np.random.default_rng(0).random(image.shape) < 0.2
    options = add_inverse_defaults(options)
    return tva.inpaint(image, mask, **options)


def call_restore(image, **options):
    options = add_inverse_defaults(options)
    return tva.restore(image, (lambda x: x / 2,) * 2, shape=image.shape, **options)


def call_divergence(image, **options):
    xp = tva.backend.get_namespace(image)
    return tva.divergence(xp.stack([image] * count_spatial_axes(image, **options)), **options)


def with_defaults(function, **defaults):
    return lambda image, **options: function(image, **defaults | options)


TV_FEATURES = "backend spacing weight progress checks_values nan tol"
FUNCTIONS = {
    "gradient": FunctionCase(lambda *a, **k: tva.gradient(*a, **k)[0, ...], "backend spacing"),
    "divergence": FunctionCase(call_divergence, "backend spacing"),
    "total_variation": FunctionCase(tva.total_variation, "backend spacing"),
    "estimate_noise": FunctionCase(
        lambda *a, **k: tva.estimate_noise(*a, **k).sigma, "checks_values nan dask"
    ),
    "solve_tv": FunctionCase(
        with_defaults(lambda *a, **k: tva.solve_tv(*a, **k).image, weight=8), TV_FEATURES
    ),
    "denoise_tv": FunctionCase(with_defaults(tva.denoise_tv, weight=8), f"{TV_FEATURES} dask"),
    "denoise": FunctionCase(
        with_defaults(tva.denoise, sigma=10, model=NETWORK),
        "backend spacing sigma progress checks_values nan dask",
    ),
    "apply": FunctionCase(with_defaults(tva.load_model(NETWORK).apply, sigma=10), "backend sigma"),
    "predict": FunctionCase(
        with_defaults(tva.load_model("local-tv").predict, sigma=10),
        "backend spacing sigma checks_values nan",
    ),
    "deconvolve": FunctionCase(call_deconvolve, f"{TV_FEATURES} sigma inverse dask"),
    "inpaint": FunctionCase(call_inpaint, "backend spacing weight progress tol sigma inverse"),
    "restore": FunctionCase(call_restore, f"{TV_FEATURES} sigma inverse couples_items"),
}


@dataclass(frozen=True)
class Library:
    array: Callable = np.asarray
    backend: object = None


def make_dask_constructor(length):
    def to_dask(values):
        chunks = [length if n > 8 else -1 for n in np.shape(values)]
        return requirements.require_module("dask.array").from_array(np.asarray(values), chunks)

    return to_dask


NUMPY = Library()
LIBRARIES = {
    "numpy": lambda: NUMPY,
    "cuda-on-cpu": lambda: Library(backend=requirements.get_cuda_on_cpu_backend()),
    "torch": lambda: Library(
        lambda values: requirements.require_module("torch").tensor(np.array(values))
    ),
    "dask": lambda: Library(make_dask_constructor(-1)),
    "dask-joined": lambda: Library(make_dask_constructor(16)),
    "dask-tiled": lambda: Library(make_dask_constructor(16)),
}


def with_cases(*required):
    """Parametrise a test over the functions with the `required` features, and their libraries."""
    cases = [
        pytest.param(case, library, id=f"{name}-{library}")
        for name, case in FUNCTIONS.items()
        for library in LIBRARIES
        if set(required) <= set(case.features.split())
        and ("dask" in case.features or "dask" not in library)
        # restore runs on its operator's device, so a backend must not offload its arrays.
        and (name, library) != ("restore", "cuda-on-cpu")
    ]
    return pytest.mark.parametrize(("case", "library"), cases, indirect=["library"])


@pytest.fixture
def library(request):
    if request.param == "dask-tiled":
        request.getfixturevalue("force_tiling")
    return LIBRARIES[request.param]()


def assert_same(case, result, expected):
    """Each certified result has an error of up to 2% of the noise, whose sigma is 10."""
    assert result.shape == expected.shape
    is_certified = "tol" in case.features and "inverse" not in case.features
    limit = 0.04 * 10 if is_certified else 1e-4 * np.abs(expected).max()
    assert np.sqrt(np.mean((result - expected) ** 2)) <= limit


def test_function_table_covers_public_api():
    functions = {name for name in tva.__all__ if name.islower()}
    assert functions - set(FUNCTIONS) <= {
        "adapt",
        "assess",
        "backends",
        "load_model",
        "train_filters",
        "train_weights",
        "psf",
        "psf_from_beads",
        "read",
        "write",
    }


@with_cases()
def test_result_is_independent_of_axis_order(case, library):
    if case.function is call_inpaint:  # Its random mask depends on the axis order.
        result = case(library)
    else:
        result = case(library, np.moveaxis(IMAGES, (0, 3), (3, 1)), axes=(0, -2), channel_axis=1)
        result = np.moveaxis(result, (3, 1), (0, 3)) if result.ndim == 4 else result
    assert_same(case, result, case(NUMPY))


@with_cases("sigma")
def test_sigma_accepts_scalars_arrays_and_noise(case, library):
    expected = case(NUMPY, sigma=7)
    ones = np.ones((1, 1, 1, 1))
    for sigma in (
        np.float32(7),
        7 * ones,
        (7 * ones).tolist(),
        library.array(7 * ones),
        tva.Noise(7.0),
    ):
        assert_same(case, case(library, sigma=sigma), expected)


@with_cases("weight")
def test_weight_accepts_scalars_and_arrays(case, library):
    expected, weight_map = case(NUMPY, weight=3), np.full((1, 18, 20, 1), 3)
    for weight in (np.array(3.0), [[[[3]]]], np.full(IMAGES.shape, 3), library.array(weight_map)):
        assert_same(case, case(library, weight=weight), expected)


@pytest.mark.parametrize("name", ["sigma", "weight"])
@with_cases("backend")
def test_sigma_and_weight_may_vary_per_item(case, library, name):
    if name not in case.features or "couples_items" in case.features:
        pytest.skip(f"The function has no per-item {name}.")
    batch_result = case(library, **{name: np.reshape([0, 20], (2, 1, 1, 1))})
    for index, value in enumerate([0, 20]):
        assert_same(case, batch_result[index], case(NUMPY, **{name: value})[index])


INVALID_ARGUMENTS = [
    ("", {"axes": (1, 1)}, "distinct axes"),
    ("", {"channel_axis": 4}, "must name an axis"),
    ("spacing", {"spacing": (1, 0)}, "spacing must be a finite number, above 0"),
    ("backend", {"backend": "unknown"}, "backend must be one of"),
    ("sigma", {"sigma": -1}, "sigma must be a finite number, at least 0"),
    ("sigma", {"sigma": np.ones(2)}, "as many axes as the image"),
    ("sigma", {"sigma": tva.Noise(1, gain=np.nan)}, "gain must be a finite number"),
    ("weight", {"weight": -1}, "weight must be a finite number, at least 0"),
    ("weight", {"weight": [[[[1, 2]]]]}, "must not vary across coupled channels"),
    ("weight", {"bounds": (1, 0)}, "lower <= upper"),
    ("weight", {"norm": "l1"}, "norm must be"),
    ("tol", {"tol": -1}, "tol must be"),
    ("inverse", {"weight": 1, "sigma": 1}, "weight cannot be combined with sigma or model"),
]


@with_cases()
def test_invalid_arguments_are_rejected_eagerly(case, library):
    for feature, options, message in INVALID_ARGUMENTS:
        if feature in case.features:
            with pytest.raises(ValueError, match=message):
                case.function(library.array(IMAGES), **AXES | options)


@with_cases("checks_values")
def test_non_finite_values_and_ambiguous_colour_are_rejected(case, library):
    for value in (np.inf,) if "nan" in case.features else (np.inf, np.nan):
        with pytest.raises(ValueError, match=r"has (NaN or )?infinite values"):
            case(library, np.where(IMAGES.max() == IMAGES, value, IMAGES))
    with pytest.raises(ValueError, match="could be colour or a volume"):
        case(library, np.zeros((9, 9, 3), np.float32), axes=None, channel_axis=None)


@with_cases("tol")
def test_convergence_warning_points_to_caller(case, library):
    with pytest.warns(tva.ConvergenceWarning, match="max_iter=2") as caught:
        case(library, weight=30, tol=1e-3, max_iter=2)
    # For a Dask array, the caller may be Dask.
    is_lazy = library.array.__name__ == "to_dask"
    assert not any(
        "tvarray/" in w.filename or (w.filename != __file__ and not is_lazy) for w in caught
    )


@pytest.mark.parametrize("library", LIBRARIES, indirect=True)
def test_unit_range_weight_on_integer_image_warns(library):
    with pytest.warns(UserWarning, match="scikit-image is 25.5") as caught:
        FUNCTIONS["denoise_tv"](library, IMAGES.clip(0, 255).astype(np.uint8), weight=0.1)
    assert caught[0].filename == __file__


@with_cases("progress")
def test_progress_is_reported(case, library):
    reports = []
    case(library, progress=reports.append)
    assert reports
    assert all(isinstance(report, tva.Progress) and report.step > 0 for report in reports)


@with_cases("backend")
def test_empty_batch_returns_empty_result(case, library):
    if "couples_items" in case.features:
        pytest.skip("restore requires a non-empty shape.")
    assert case(library, IMAGES[:0]).shape == (0, *case(NUMPY).shape[1:])


def test_chunks_of_complete_items_accept_tol_none():
    options = {"weight": np.reshape([2, 20], (2, 1, 1, 1)), "tol": None, "max_iter": 9}
    source = requirements.require_module("dask.array").from_array(IMAGES, (1, -1, -1, -1))
    assert_allclose(
        tva.denoise_tv(source, **AXES | options), tva.denoise_tv(IMAGES, **AXES | options)
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_insufficient_memory_is_rejected_eagerly(name, monkeypatch):
    monkeypatch.setattr("tvarray.inputs.memory.MIN_CHECKED_BYTES", 0)
    monkeypatch.setattr(NumpyBackend, "free_memory", lambda _: 1000)
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes"):
        FUNCTIONS[name](NUMPY)


# The excluded functions have a second argument that would need as much memory as the image.
@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"divergence", "inpaint", "restore"}))
def test_oversized_input_is_rejected_before_allocation(name):
    with pytest.raises(MemoryError, match=r"needs [\d,]{19,} bytes"):
        FUNCTIONS[name](NUMPY, np.broadcast_to(np.uint8(0), (10**4, 10**5, 10**5, 2)))


MEMORY_CASES = FUNCTIONS | {
    "denoise_tv, no weight": FunctionCase(tva.denoise_tv, ""),
    "denoise, no model": FunctionCase(tva.denoise, ""),
    "denoise, local-tv": FunctionCase(with_defaults(tva.denoise, model="local-tv"), ""),
    "deconvolve, no model": FunctionCase(with_defaults(call_deconvolve, model=None), ""),
    "inpaint, no model": FunctionCase(with_defaults(call_inpaint, model=None), ""),
}
SHAPES = {
    "grey": ((200, 210), {}),
    "colour": ((110, 120, 3), {"channel_axis": -1}),
    "batch": ((20, 50, 50), {"axes": (1, 2)}),
    "volume": ((20, 48, 50), {}),
}


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("name", sorted(set(MEMORY_CASES) - {"divergence"}))
def test_memory_estimate_bounds_measured_peak(name, kind, rng, monkeypatch):
    (shape, axes), estimates = SHAPES[kind], []
    if kind == "volume" and name in ("apply", "denoise"):
        axes = {"axes": (0, 2)}
    image = rng.poisson(make_blobs(shape) / 5).astype(np.uint16)
    monkeypatch.setattr(
        "tvarray.inputs.validated_input.require_memory", lambda n, *_: estimates.append(n)
    )
    MEMORY_CASES[name].function(image, **axes)  # Exclude the memory for compilation.
    tracemalloc.start()
    try:
        MEMORY_CASES[name].function(image, **axes)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - 2**15 <= estimates[-1] <= 2.2 * peak  # Allow for Python objects.
