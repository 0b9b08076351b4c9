// Pointwise and stencil operators for any RANK, with one thread per value or pixel. They are
// memory-bound, so they use no tiles.
#include "common.cuh"

// Must match the layout in `launcher.pack_axes`.
struct Axes {
  int64 length[RANK], stride[RANK];
  double scale[RANK];

  DEVICE int64 get_coordinate(int64 index, int a) const {
    // Division is several times faster in 32 bits.
    if ((index | stride[a] | length[a]) >> 32) return index / stride[a] % length[a];
    return unsigned(index) / unsigned(stride[a]) % unsigned(length[a]);
  }
};

KERNEL(256) gradient(const real* image, real* field, int64 size, Axes axes) {
  const int64 i = get_thread_index();
  if (i >= size) return;
  EACH(a, RANK) {
    const bool last = axes.get_coordinate(i, a) == axes.length[a] - 1;
    field[a * size + i] = last ? 0 : (image[i + axes.stride[a]] - image[i]) * real(axes.scale[a]);
  }
}

KERNEL(256) divergence(const real* field, real* image, int64 size, Axes axes) {
  const int64 i = get_thread_index();
  if (i >= size) return;
  real sum = 0;
  EACH(a, RANK) {
    const int64 coordinate = axes.get_coordinate(i, a);
    const real outflow = coordinate < axes.length[a] - 1 ? field[a * size + i] : 0;
    const real inflow = coordinate > 0 ? field[a * size + i - axes.stride[a]] : 0;
    sum += (outflow - inflow) * real(axes.scale[a]);
  }
  image[i] = sum;
}

KERNEL(256) energy(const real* image, real* energies, int64 items, int64 channels, Axes axes) {
  const int64 pixels = axes.length[0] * axes.stride[0];
  const int64 item = get_thread_index() / pixels, pixel = get_thread_index() - item * pixels;
  if (item >= items) return;
  real sum = 0;
  EACH(a, RANK) if (axes.get_coordinate(pixel, a) < axes.length[a] - 1) {
    for (int64 k = 0; k < channels; ++k) {
      const real* centre = image + (item * channels + k) * pixels + pixel;
      const real difference = (centre[axes.stride[a]] - *centre) * real(axes.scale[a]);
      sum += difference * difference;
    }
  }
  energies[get_thread_index()] = sum;
}

// Correlate along the first of `axes`.
KERNEL(256)
smooth(const real* image, const real* taps, real* smoothed, int64 size, int64 count, Axes axes) {
  const int64 i = get_thread_index();
  if (i >= size) return;
  const int64 coordinate = axes.get_coordinate(i, 0), last = axes.length[0] - 1;
  real sum = 0;
  for (int tap = 0; tap < count; ++tap) {
    const int64 source = coordinate + tap - count / 2;
    sum += taps[tap] * image[i + ((source < 0      ? 0
                                   : source > last ? last
                                                   : source) -
                                  coordinate) *
                                     axes.stride[0]];
  }
  smoothed[i] = sum;
}

// With `clear_edges`, each component is taken as zero at the far edge of its axis.
KERNEL(256)
project(const real* field, const real* radius, real* projected, int64 items, int64 channels,
        int64 item_stride, int64 pixel_stride, int64 isotropic, int64 clear_edges, Axes axes) {
  const int64 pixels = axes.length[0] * axes.stride[0], size = items * channels * pixels;
  const int64 item = get_thread_index() / pixels, pixel = get_thread_index() - item * pixels;
  if (item >= items) return;
  const int64 first = item * channels * pixels + pixel;
  real squares[RANK] = {}, total = 0;
  bool is_valid[RANK];
  EACH(a, RANK) {
    is_valid[a] = !clear_edges || axes.get_coordinate(pixel, a) < axes.length[a] - 1;
    for (int64 k = 0; is_valid[a] && k < channels; ++k) {
      const real value = field[a * size + first + k * pixels];
      squares[a] += value * value;
    }
    total += squares[a];
  }
  EACH(a, RANK) {
    const real factor = get_shrink_factor(isotropic ? total : squares[a],
                                          radius[item * item_stride + pixel * pixel_stride]);
    for (int64 k = 0; k < channels; ++k) {
      const int64 i = a * size + first + k * pixels;
      projected[i] = is_valid[a] ? factor * field[i] : 0;
    }
  }
}

KERNEL(256)
combine(double a, const real* first, double b, const real* second, real* result, int64 size) {
  const int64 i = get_thread_index();
  if (i < size) result[i] = real(a) * first[i] + real(b) * second[i];
}

// An item has `count` slabs of two halves. Each interior half overlaps the adjacent slab's half.
KERNEL(256)
overlap(const real* slabs, const real* onto, real* result, int64 count, int64 half, int64 size) {
  const int64 i = get_thread_index(), half_index = i / half % (2 * count);
  if (i >= size) return;
  const bool is_interior = half_index > 0 && half_index + 1 < 2 * count;
  const real neighbour = is_interior ? slabs[half_index % 2 ? i + half : i - half] : 0;
  result[i] = slabs[i] + neighbour + (onto ? onto[i] : 0);
}
