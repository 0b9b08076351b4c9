// The backward pass of a layer's clipping and gate. A warp processes WARP x DEPTH pixels for all
// filters, and updates `grad_dual` in place. `partials`, (runs, filters, 1 + 2 GATES), receives the
// gradient of the threshold, then those of each gate's spread and gather.
#include "gate.cuh"

KERNEL(128)
layer_gradient(const real* __restrict__ preactivation, const real* __restrict__ threshold,
               const real* __restrict__ spread, const real* __restrict__ gather,
               const real* activity, const real* grad_gathered, real* grad_dual,
               real* grad_activity, real* partials, int64 items, int64 filters, int64 plane) {
  const int64 runs = (plane + WARP * DEPTH - 1) / (WARP * DEPTH), run = get_thread_index() / WARP;
  const int64 item = run / runs, pixel = run % runs * WARP * DEPTH + threadIdx.x % WARP;
  if (item >= items) return;
  auto is_valid = [&](int d) { return pixel + d * WARP < plane; };
  auto get_index = [&](int d, int64 k) { return (item * filters + k) * plane + pixel + d * WARP; };
  auto get_gate_index = [&](int d, int j) { return (item * GATES + j) * plane + pixel + d * WARP; };

  real before[DEPTH][GATE_SLOTS], grad_after[DEPTH][GATE_SLOTS], grad_before[DEPTH][GATE_SLOTS];
  EACH(d, DEPTH) EACH(j, GATES) {
    before[d][j] = is_valid(d) ? activity[get_gate_index(d, j)] : 0;
    grad_before[d][j] = grad_after[d][j] = is_valid(d) ? grad_gathered[get_gate_index(d, j)] : 0;
  }
  real prefetched[DEPTH], grad_prefetched[DEPTH];  // loaded one filter ahead
  auto prefetch = [&](int64 k) {
    EACH(d, DEPTH) {
      prefetched[d] = is_valid(d) && k < filters ? preactivation[get_index(d, k)] : 0;
      grad_prefetched[d] = is_valid(d) && k < filters ? grad_dual[get_index(d, k)] : 0;
    }
  };
  prefetch(0);
  for (int64 k = 0; k < filters; ++k) {
    real weights[GATE_SLOTS], sums[1 + 2 * GATES] = {};
    EACH(j, GATES) weights[j] = spread[k * GATES + j];
    real values[DEPTH], grad_values[DEPTH];
    EACH(d, DEPTH) values[d] = prefetched[d], grad_values[d] = grad_prefetched[d];
    prefetch(k + 1);
    EACH(d, DEPTH) {
      const real value = values[d], grad_clipped = grad_values[d], sign = (value > 0) - (value < 0);
      real drive = 0;
      EACH(j, GATES) drive += weights[j] * before[d][j];
      const GateValue gate = evaluate_gate(drive);
      real grad_preactivation = fabs(value) < threshold[k] * gate.factor ? grad_clipped : 0;
      const real grad_limit = (grad_clipped - grad_preactivation) * sign;
      const real grad_drive = grad_limit * threshold[k] * gate.slope;
      sums[0] += grad_limit * gate.factor;
      EACH(j, GATES) {
        grad_preactivation += sign * gather[j * filters + k] * grad_after[d][j];
        grad_before[d][j] += grad_drive * weights[j];
        sums[1 + 2 * j] += grad_drive * before[d][j];
        sums[2 + 2 * j] += grad_after[d][j] * fabs(value);
      }
      if (is_valid(d)) grad_dual[get_index(d, k)] = grad_preactivation;
    }
    sum_warp_array(
        sums, [&](int i, real sum) { partials[(run * filters + k) * (1 + 2 * GATES) + i] = sum; });
  }
  EACH(d, DEPTH)
    EACH(j, GATES)
      if (is_valid(d)) grad_activity[get_gate_index(d, j)] = grad_before[d][j];
}
