// Overlap-add the patches of a synthesis, plus `onto` unless it is null. Unlike atomics, this is
// deterministic. Each block computes one tile of one plane of the image.
#include "common.cuh"
#include "patches.cuh"

KERNEL(THREADS)
patches(const real* __restrict__ partials, const real* __restrict__ onto, real* __restrict__ image,
        int64 rows, int64 columns) {
  const int64 height = rows + SIZE - 1, width = columns + SIZE - 1;
  const unsigned tiles_x = count_tiles(columns, WARP), tiles_y = count_tiles(rows, TILE_HEIGHT);
  const unsigned blocks_x = count_tiles(width, WARP), blocks_y = count_tiles(height, TILE_HEIGHT);
  const unsigned plane = blockIdx.x / blocks_x / blocks_y, row = blockIdx.x / blocks_x % blocks_y;
  const unsigned column = blockIdx.x % blocks_x;
  const int64 y = int64(row) * TILE_HEIGHT + threadIdx.x / WARP,
              x = int64(column) * WARP + threadIdx.x % WARP;
  if (x >= width) return;
  const int64 first = (plane * height + y) * width + x;

  real sums[ROWS];
  EACH(r, ROWS) sums[r] = onto && y + r * LINES < height ? onto[first + r * LINES * width] : 0;
  EACH(up, (PATCH_HEIGHT + TILE_HEIGHT - 1) / TILE_HEIGHT) EACH(left, 2) {
    const int a = up * TILE_HEIGHT + threadIdx.x / WARP, b = left * WARP + threadIdx.x % WARP;
    const bool is_valid = row - up < tiles_y && column - left < tiles_x && b < PATCH_WIDTH;
    const int64 tile = (int64(plane / CHANNELS) * tiles_y + row - up) * tiles_x + column - left;
    const real* patch =
        partials + (tile * CHANNELS + plane % CHANNELS) * PATCH + a * PATCH_WIDTH + b;
    EACH(r, ROWS)
      sums[r] += is_valid && a + r * LINES < PATCH_HEIGHT ? patch[r * LINES * PATCH_WIDTH] : 0;
  }
  EACH(r, ROWS) if (y + r * LINES < height) image[first + r * LINES * width] = sums[r];
}
