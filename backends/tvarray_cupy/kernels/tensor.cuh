// Matrix products on tensor cores, within a few bits of float32 (3xTF32). TF32 has a 10-bit
// mantissa, so each factor is split into a high and a low term, and three products are summed.
#include "common.cuh"

// A warp's fragment of 32 pixels x 8 planes. A lane holds every eighth pixel of two adjacent
// planes.
struct Block {
  real at[4][2];
};
DEVICE int get_pixel(int p) { return threadIdx.x % WARP / 4 + 8 * p; }
DEVICE int get_plane(int block, int e) { return 8 * block + threadIdx.x % 4 * 2 + e; }
#define EACH_ENTRY EACH(p, 4) EACH(e, 2)

__device__ constexpr int count_blocks(int planes) { return (planes + 7) / 8; }

// A matrix in shared memory that maps FROM blocks of planes to TO blocks, in fragment order.
template <int FROM, int TO>
struct Matrix {
  Pack<2> at[FROM][TO][WARP];

  template <class Entry>
  DEVICE void fill(Entry get_entry) {
    for (int i = threadIdx.x; i < FROM * TO * WARP; i += blockDim.x) {
      const int from = i / WARP / TO, to = i / WARP % TO;
      EACH(e, 2)
        at[from][to][i % WARP].at[e] = get_entry(get_plane(from, e), 8 * to + get_pixel(0));
    }
  }
};

#ifdef __CUDACC_RTC__  // The CPU harness defines its own.
DEVICE void mma(real (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

DEVICE void split_tf32(real value, unsigned& high, unsigned& low) {
  high = (__float_as_uint(value) + 0x1000) & 0xffffe000;
  low = __float_as_uint(value - __uint_as_float(high));
}

// Add `left` times one block row of a `Matrix` to `sums`. The instruction contracts a lane's planes
// t and t + 4. Both factors supply planes 2t and 2t + 1 there, so a result is a valid left factor
// without a shuffle.
template <int TO>
DEVICE void multiply_add(Block (&sums)[TO], const Block& left, const Pack<2> (&right)[TO][WARP]) {
  unsigned high[2][4], low[2][4];
  EACH_ENTRY split_tf32(left.at[p][e], high[p / 2][p % 2 + 2 * e], low[p / 2][p % 2 + 2 * e]);
  EACH(to, TO) {
    const Pack<2> weights = right[to][threadIdx.x % WARP];
    unsigned right_high[2], right_low[2];
    EACH(e, 2) split_tf32(weights.at[e], right_high[e], right_low[e]);
    EACH(half, 2) {
      real c[4];
      EACH(i, 4) c[i] = sums[to].at[2 * half + i / 2][i % 2];
      mma(c, low[half], right_high), mma(c, high[half], right_low), mma(c, high[half], right_high);
      EACH(i, 4) sums[to].at[2 * half + i / 2][i % 2] = c[i];
    }
  }
}
