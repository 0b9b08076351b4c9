// Reductions. CuPy's have a high launch overhead, and use only one block per output value.
#include "common.cuh"

// Each warp writes the minimum and maximum of `run_length` values to `partials`, (items, runs, 2).
KERNEL(256) extremes(const real* image, real* partials, int64 items, int64 size, int64 run_length) {
  const int64 run_count = (size + run_length - 1) / run_length, warp = get_thread_index() / WARP;
  if (warp >= items * run_count) return;
  const int64 start = warp % run_count * run_length,
              stop = start + run_length < size ? start + run_length : size;
  const real* values = image + warp / run_count * size;
  real minimum = values[start], maximum = minimum;
  auto update_range = [&](real low, real high) {  // Unlike fmin and fmax, propagates NaN.
    minimum = low < minimum || low != low ? low : minimum;
    maximum = high > maximum || high != high ? high : maximum;
  };
#pragma unroll 16
  for (int64 i = start + threadIdx.x % WARP; i < stop; i += WARP)
    update_range(values[i], values[i]);
  for (int delta = WARP / 2; delta > 0; delta /= 2) {
    const real low = __shfl_down_sync(ALL_LANES, minimum, delta);
    update_range(low, __shfl_down_sync(ALL_LANES, maximum, delta));
  }
  if (threadIdx.x % WARP == 0) partials[2 * warp] = minimum, partials[2 * warp + 1] = maximum;
}

// Sum `count` rows of `size` values. A block handles 8 columns, which fill a 32-byte sector.
KERNEL(512) total(const real* __restrict__ partials, real* totals, int64 count, int64 size) {
  __shared__ double sums[8][64 + 1];
  const int64 column = int64(blockIdx.x) * 8 + threadIdx.x % 8;
  double sum = 0;
#pragma unroll 8
  for (int64 row = threadIdx.x / 8; row < count; row += 64)
    sum += column < size ? partials[row * size + column] : 0;
  sums[threadIdx.x % 8][threadIdx.x / 8] = sum;
  __syncthreads();
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (warp >= 8) return;
  sum = sum_lanes(sums[warp][lane] + sums[warp][WARP + lane]);
  if (lane == 0 && blockIdx.x * 8 + warp < size) totals[int64(blockIdx.x) * 8 + warp] = sum;
}
