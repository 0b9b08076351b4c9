// The subset of CUDA that runs the kernels on a CPU, for tests. Blocks run describe_one at a time, with a fibre for
// each thread. A warp runs as far as it can before the next describe_one starts, in either order, so that a
// missing barrier changes the result.
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

using std::fabs, std::fmax, std::fmin, std::sqrt;
template <class T>
T rsqrt(T value) { return 1 / sqrt(value); }

struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) double2 { double x, y; };
template <class T>
void __stwb(T* target, T value) { *target = value; }
static float __saturatef(float value) { return fmin(fmax(value, 0.f), 1.f); }

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace fibres {

enum Wait { WARP_BARRIER, BLOCK_BARRIER, FINISHED };
constexpr int STACK = 1 << 17, MAX_THREADS = 1024;

struct Fibre {
  ucontext_t context;
  Wait wait;
  int parity;
  double published[2];
};

static Fibre all[MAX_THREADS];
static ucontext_t scheduler;
static std::function<void()> kernel;

static void yield_fibre(Wait wait) {
  all[threadIdx.x].wait = wait;
  swapcontext(&all[threadIdx.x].context, &scheduler);
}

// Publish `value`, synchronise the warp, and return a function that reads another lane's value.
static auto publish_value(double value) {
  const int parity = all[threadIdx.x].parity ^= 1;
  all[threadIdx.x].published[parity] = value;
  yield_fibre(WARP_BARRIER);
  return [parity](int lane) { return all[threadIdx.x / 32 * 32 + lane].published[parity]; };
}

// Run the warp from `first` until it waits for the block or ends. False if it diverges.
static bool run_warp(int first, bool reversed) {
  do {
    for (int i = 0; i < 32; ++i) {
      threadIdx.x = first + (reversed ? 31 - i : i);
      swapcontext(&scheduler, &all[threadIdx.x].context);
    }
    for (int i = 1; i < 32; ++i)
      if (all[first + i].wait != all[first].wait) return false;
  } while (all[first].wait == WARP_BARRIER);
  return true;
}

static bool run_block(bool reversed) {
  static std::unique_ptr<char[]> stacks(new char[size_t(STACK) * MAX_THREADS]);
  for (unsigned i = 0; i < blockDim.x; ++i) {
    getcontext(&all[i].context);
    all[i].context.uc_stack = {&stacks[size_t(i) * STACK], 0, STACK};
    all[i].parity = 0;
    makecontext(&all[i].context, +[] { kernel(), yield_fibre(FINISHED); }, 0);
  }
  const int warps = blockDim.x / 32;
  do {
    for (int i = 0; i < warps; ++i)
      if (!run_warp(32 * (reversed ? warps - 1 - i : i), reversed)) return false;
    for (int i = 1; i < warps; ++i)
      if (all[32 * i].wait != all[0].wait) return false;
  } while (all[0].wait == BLOCK_BARRIER);
  return true;
}

template <class... A, size_t... I>
void call(void (*function)(A...), void** args, std::index_sequence<I...>) {
  function(*static_cast<A*>(args[I])...);
}

template <class... A>
bool launch(void (*function)(A...), unsigned grid, unsigned block, void** args, bool reversed) {
  kernel = [=] { call(function, args, std::index_sequence_for<A...>{}); };
  blockDim.x = block, gridDim.x = grid;
  for (unsigned i = 0; i < grid; ++i) {
    blockIdx.x = reversed ? grid - 1 - i : i;
    if (!run_block(reversed)) return false;
  }
  return true;
}

// For each parameter: whether it is a pointer, then NumPy's kind and size of it or of its target.
template <class... A>
int describe(void (*)(A...), int* out) {
  auto describe_one = [&](auto* tag) {
    using P = std::remove_pointer_t<decltype(tag)>;
    using T = std::remove_cv_t<std::remove_pointer_t<P>>;
    *out++ = std::is_pointer_v<P>;
    *out++ = std::is_same_v<T, bool> ? 'b' : std::is_integral_v<T> ? 'i' : std::is_class_v<T> ? 'V' : 'f';
    *out++ = sizeof(T);
  };
  (describe_one(static_cast<A*>(nullptr)), ...);
  return sizeof...(A);
}

}  // namespace fibres

static void __syncthreads() { fibres::yield_fibre(fibres::BLOCK_BARRIER); }

template <class T>
T __shfl_sync(unsigned, T value, int source, int width = 32) {
  const int lane = threadIdx.x % 32;
  return fibres::publish_value(value)(lane / width * width + source % width);
}

template <class T>
T __shfl_down_sync(unsigned, T value, int delta, int width = 32) {
  const int lane = threadIdx.x % 32;
  return fibres::publish_value(value)(lane % width + delta < width ? lane + delta : lane);
}

static void __syncwarp() { fibres::yield_fibre(fibres::WARP_BARRIER); }

static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// PTX's mma.m16n8k8 on TF32, which reads the top 19 bits of a factor, with its layout of fragments.
static void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  static float lefts[2][fibres::MAX_THREADS / 32][16][8], rights[2][fibres::MAX_THREADS / 32][8][8];
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, lane_in_group = threadIdx.x % 4;
  const int parity = fibres::all[threadIdx.x].parity ^= 1;
  auto &left = lefts[parity][warp];
  auto &right = rights[parity][warp];
  for (int i = 0; i < 4; ++i)
    left[group + i % 2 * 8][lane_in_group + i / 2 * 4] = __uint_as_float(a[i] & 0xffffe000);
  for (int i = 0; i < 2; ++i) right[lane_in_group + i * 4][group] = __uint_as_float(b[i] & 0xffffe000);
  __syncwarp();
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k) c[i] += left[group + i / 2 * 8][k] * right[k][2 * lane_in_group + i % 2];
}

static bool __any_sync(unsigned, bool value) {
  const auto read = fibres::publish_value(value);
  for (int lane = 0; lane < 32; ++lane)
    if (read(lane)) return true;
  return false;
}

#define EXPORT(name)                                                                   \
  extern "C" bool launch(unsigned grid, unsigned block, void** args, bool reversed) {  \
    return fibres::launch(name, grid, block, args, reversed);                          \
  }                                                                                    \
  extern "C" int describe(int* out) { return fibres::describe(name, out); }
