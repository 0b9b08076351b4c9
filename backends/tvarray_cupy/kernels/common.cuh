// Definitions shared by all kernels. The launcher defines `real` and each upper-case constant that
// a file leaves undefined. Grids and blocks are 1-D, which avoids the limit of 65,535 on y and z.
// Python's int and float arrive as `int64` and double.

using int64 = long long;

#define DEVICE __device__ __forceinline__
#define RESIDENT_KERNEL(threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks)
#define KERNEL(threads) RESIDENT_KERNEL(threads, 1)
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr unsigned ALL_LANES = ~0u;
constexpr int WARP = 32;

DEVICE int64 get_thread_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

DEVICE real clip(real value, real low, real high) { return fmin(fmax(value, low), high); }

// Sum each group of WIDTH lanes into its first lane. Unlike atomics, this is deterministic.
template <int WIDTH = WARP, class Number>
DEVICE Number sum_lanes(Number value) {
#pragma unroll
  for (int delta = WIDTH / 2; delta > 0; delta /= 2)
    value += __shfl_down_sync(ALL_LANES, value, delta, WIDTH);
  return value;
}

// Sum each of the `values` over the warp; one lane calls `emit(index, sum)` for each. Lanes
// exchange halves of their arrays, so a value costs about one shuffle instead of the five of
// `sum_lanes`.
template <int COUNT, int DELTA = WARP / 2, class Emit>
DEVICE void sum_warp_array(const real (&values)[COUNT], Emit emit, int first = 0,
                           int valid_count = COUNT) {
  if constexpr (DELTA == 0) {
    EACH(i, COUNT) if (i < valid_count) emit(first + i, values[i]);
  } else {
    constexpr int HALF = (COUNT + 1) / 2;
    const bool upper = threadIdx.x & DELTA;
    real reduced[HALF];
    EACH(i, HALF) {
      const real low = values[i], high = HALF + i < COUNT ? values[(HALF + i) % COUNT] : 0;
      const real received = __shfl_sync(ALL_LANES, upper ? low : high, threadIdx.x ^ DELTA);
      reduced[i] = (upper ? high : low) + received;
    }
    valid_count = upper ? valid_count - HALF : valid_count < HALF ? valid_count : HALF;
    sum_warp_array<HALF, DELTA / 2>(reduced, emit, first + upper * HALF, valid_count);
  }
}

// min(1, radius / sqrt(square)). Both forms discard the NaN of 0 / 0, and the saturation is a
// modifier of the multiply instruction.
DEVICE float get_shrink_factor(float square, float radius) {
  return __saturatef(radius * rsqrt(square));
}
DEVICE double get_shrink_factor(double square, double radius) {
  return fmin(1.0, radius * rsqrt(square));
}

// A vector for one aligned memory access of up to 16 bytes.
template <int COUNT>
struct alignas(COUNT * sizeof(real)) Pack {
  real at[COUNT];
};
constexpr int MAX_PACK = 16 / sizeof(real);

// Vector stores to global memory. The compiler splits a plain assignment into scalar stores.
DEVICE void store_pack(float* target, const float (&v)[4]) {
  __stwb((float4*)target, {v[0], v[1], v[2], v[3]});
}
DEVICE void store_pack(float* target, const float (&v)[2]) {
  __stwb((float2*)target, {v[0], v[1]});
}
DEVICE void store_pack(double* target, const double (&v)[2]) {
  __stwb((double2*)target, {v[0], v[1]});
}
DEVICE void store_pack(real* target, const real (&v)[1]) { *target = v[0]; }
