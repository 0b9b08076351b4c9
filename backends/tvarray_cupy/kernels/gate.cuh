// The gate of one filter at one pixel, from GATES planes of activity. GATES may be zero.
#include "common.cuh"

constexpr int GATE_SLOTS = GATES ? GATES : 1;

struct GateValue {
  real factor, slope;  // the threshold's multiplier, and its derivative with respect to the drive
};

DEVICE GateValue evaluate_gate(real drive) {
  if (!GATES) return {1, 0};
  const real damping = rsqrt(1 + drive * drive);
  return {1 + drive * damping, damping * damping * damping};
}
