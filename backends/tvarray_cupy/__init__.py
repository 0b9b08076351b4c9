"""The backend for NVIDIA GPUs: CUDA kernels, compiled and launched by CuPy."""

from tvarray.backend import Backend

INSTALL_HINT = "install tvarray with its 'cuda12' or 'cuda13' extra, to match nvidia-smi's version"


def load() -> Backend:
    """Return the backend, or raise a RuntimeError that names the missing component."""
    try:
        import cupy
    except ModuleNotFoundError as error:
        raise RuntimeError(f"CuPy is not installed: {INSTALL_HINT}.") from error
    try:
        cupy.cuda.runtime.getDeviceCount()  # Importing CuPy succeeds without a driver or GPU.
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"CuPy finds no usable GPU ({error}). Install NVIDIA's driver, and {INSTALL_HINT}."
        ) from error
    try:
        min_architecture = min(cupy.cuda.nvrtc.getSupportedArchs())
    except Exception as error:  # Each library loader raises a different exception type.
        raise RuntimeError(
            f"CuPy finds no NVRTC, its compiler ({error}): {INSTALL_HINT}."
        ) from error
    if (architecture := int(cupy.cuda.Device().compute_capability)) < min_architecture:
        raise RuntimeError(
            f"This GPU is sm_{architecture}, and the installed CUDA compiles for "
            f"sm_{min_architecture} and later. "
            "Install tvarray with its 'cuda12' extra, instead of 'cuda13'."
        )

    from tvarray_cupy.backend import CupyBackend

    return CupyBackend(cupy)
