"""Valid 2-D correlation and its two adjoints on the Array API, as matrix products."""

from itertools import product

from tvarray.backend.arrays import Array, get_namespace, pad_axis


def get_dual_shape(image: Array, bank: Array) -> tuple[int, ...]:
    (item_count, _, height, width), (filter_count, _, _, size) = image.shape, bank.shape
    return item_count, filter_count, height - size + 1, width - size + 1


def extract_windows(image: Array, size: int) -> Array:
    """Return every window as a column (im2col): (items, channels·size², windows)."""
    xp = get_namespace(image)
    item_count, channel_count, height, width = image.shape
    row_count, column_count = height - size + 1, width - size + 1
    offsets = product(range(size), repeat=2)
    shifts = [image[..., y : y + row_count, x : x + column_count] for y, x in offsets]
    shape = item_count, channel_count * size**2, row_count * column_count
    return xp.reshape(xp.stack(shifts, axis=2), shape)


def correlate_valid(image: Array, bank: Array) -> Array:
    xp = get_namespace(image)
    filter_count, _, _, size = bank.shape
    responses = xp.reshape(bank, (filter_count, -1)) @ extract_windows(image, size)
    return xp.reshape(responses, get_dual_shape(image, bank))


def correlate_adjoint(dual: Array, bank: Array) -> Array:
    xp = get_namespace(dual)
    item_count, filter_count, row_count, column_count = dual.shape
    _, channel_count, _, size = bank.shape
    taps = xp.reshape(bank, (filter_count, -1)).T @ xp.reshape(dual, (item_count, filter_count, -1))
    taps = xp.reshape(taps, (item_count, channel_count, size, size, row_count, column_count))
    lines: Array = sum(pad_axis(taps[:, :, :, x, ...], -1, x, size - 1 - x) for x in range(size))
    return sum(pad_axis(lines[:, :, y, ...], -2, y, size - 1 - y) for y in range(size))


def compute_filter_gradient(image: Array, dual: Array) -> Array:
    xp = get_namespace(image)
    item_count, filter_count, row_count, _ = dual.shape
    size = image.shape[2] - row_count + 1
    products = xp.reshape(dual, (item_count, filter_count, -1)) @ extract_windows(image, size).mT
    return xp.reshape(xp.sum(products, axis=0), (filter_count, image.shape[1], size, size))
