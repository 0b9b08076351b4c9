// The local weight model at each pixel: a sum of RAMPS ramps over the fourth roots of FEATURES.
#include "common.cuh"

KERNEL(256)
ramp_sum(const real* __restrict__ energies, const real* __restrict__ slopes,
         const real* __restrict__ heights, real* totals, int64 items, int64 pixels) {
  const int64 item = get_thread_index() / pixels, pixel = get_thread_index() - item * pixels;
  if (item >= items) return;
  real roots[FEATURES], total = heights[RAMPS];
  EACH(f, FEATURES) roots[f] = sqrt(sqrt(energies[(item * FEATURES + f) * pixels + pixel]));
  for (int ramp = 0; ramp < RAMPS; ++ramp) {
    const real* slope = slopes + ramp * (FEATURES + 1);
    real drive = slope[FEATURES];
    EACH(f, FEATURES) drive += slope[f] * roots[f];
    total += heights[ramp] * clip(drive, 0, 1);
  }
  totals[get_thread_index()] = fmax(total, real(0));
}
