// The gradient of a correlation with respect to its filters. A warp accumulates every tap of GROUP
// filters and one channel in registers, over a strip of WARP columns and `strip_height` rows. ROWS
// rows share each load of the image. `partials` is (strips, filters, channels, SIZE, SIZE).
#include "common.cuh"

constexpr int ROWS = 8, TAPS = SIZE * SIZE;

KERNEL(128)
filter_gradient(const real* __restrict__ image, const real* __restrict__ dual, real* partials,
                int64 items, int64 filters, int64 channels, int64 rows, int64 columns,
                int64 strip_height) {
  const unsigned strips_x = (columns + WARP - 1) / WARP,
                 strips_y = (rows + strip_height - 1) / strip_height;
  const unsigned groups = (filters + GROUP - 1) / GROUP, task = get_thread_index() / WARP;
  const unsigned c = task % unsigned(channels), remainder = task / unsigned(channels);
  const unsigned k = remainder % groups * GROUP, strip = remainder / groups,
                 item = strip / strips_x / strips_y;
  if (item >= items) return;
  const int64 top = strip / strips_x % strips_y * strip_height,
              x = int64(strip % strips_x) * WARP + threadIdx.x % WARP;
  const int64 height = rows + SIZE - 1, width = columns + SIZE - 1;
  const real* pixels = image + (item * channels + c) * height * width + x;
  const real* responses = dual + (item * filters + k) * rows * columns + x;

  real sums[GROUP * TAPS] = {};
  for (int64 y = top; x < columns && y < top + strip_height && y < rows; y += ROWS) {
    const int valid = rows - y < ROWS ? rows - y : ROWS;
    real response[GROUP][ROWS];
    EACH(g, GROUP) EACH(r, ROWS) {
      const real* row = responses + (g * rows + y) * columns;
      response[g][r] = r < valid && k + g < filters ? row[r * int(columns)] : 0;
    }
    EACH(i, ROWS + SIZE - 1) EACH(b, SIZE) {
      const real value = i < valid + SIZE - 1 ? (pixels + y * width + i * int(width))[b] : 0;
      EACH(g, GROUP) EACH(r, ROWS) {
        if (i >= r && i - r < SIZE) sums[g * TAPS + (i - r) * SIZE + b] += response[g][r] * value;
      }
    }
  }
  sum_warp_array(sums, [&](int i, real sum) {
    const int64 filter = k + i / TAPS;
    if (filter < filters)
      partials[((strip * filters + filter) * channels + c) * TAPS + i % TAPS] = sum;
  });
}
