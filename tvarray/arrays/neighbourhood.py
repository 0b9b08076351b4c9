"""Rank filters and reductions over the 3×3(×3) neighbourhood, with mirrored boundaries."""

from collections.abc import Callable, Iterator, Sequence

from tvarray.backend import Array, get_namespace
from tvarray.backend.stencil import slice_axis


def get_neighbours(image: Array, axis: int) -> tuple[Array, Array]:
    """Return the previous and the next pixel of each pixel along `axis`."""
    xp, length = get_namespace(image), image.shape[axis]
    if length == 1:
        return image, image
    before = [slice_axis(image, axis, 1, 2), slice_axis(image, axis, 0, length - 1)]
    after = [slice_axis(image, axis, 1, length), slice_axis(image, axis, length - 2, length - 1)]
    return xp.concat(before, axis=axis), xp.concat(after, axis=axis)


def reduce_neighbourhood(
    operator: Callable[[Array, Array], Array], image: Array, axes: Sequence[int]
) -> Array:
    """Reduce each pixel and its neighbours with an associative, commutative `operator`."""
    for axis in axes:
        image = operator(operator(*get_neighbours(image, axis)), image)
    return image


def apply_median_filter(image: Array, axes: Sequence[int]) -> Array:
    """Apply a 3-tap median filter along each of `axes` in turn."""
    xp = get_namespace(image)
    for axis in axes:
        before, after = get_neighbours(image, axis)
        image = xp.maximum(xp.minimum(before, after), xp.minimum(xp.maximum(before, after), image))
    return image


def compute_trimmed_range(image: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """Return the second lowest and the second highest neighbour of each pixel."""
    xp, neighbours = get_namespace(image), _iterate_neighbours(image, axes)
    first, second = next(neighbours), next(neighbours)
    highest = second_lowest = xp.maximum(first, second)
    lowest = second_highest = xp.minimum(first, second)
    for pixel in neighbours:
        second_highest = xp.maximum(second_highest, xp.minimum(highest, pixel))
        second_lowest = xp.minimum(second_lowest, xp.maximum(lowest, pixel))
        highest, lowest = xp.maximum(highest, pixel), xp.minimum(lowest, pixel)
    return second_lowest, second_highest


def _iterate_neighbours(image: Array, axes: Sequence[int]) -> Iterator[Array]:
    """Yield `image` shifted by each nonzero offset in {−1, 0, 1} along `axes`."""
    if axes:
        yield from _iterate_neighbours(image, axes[1:])
        for shifted in get_neighbours(image, axes[0]):
            yield shifted
            yield from _iterate_neighbours(shifted, axes[1:])
