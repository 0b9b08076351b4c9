// Kernels for arrays that fit in the cache. LANES threads cooperate on each output value.
#include "common.cuh"

// The strides separate the matrices of a stack; a stride of zero broadcasts one matrix.
KERNEL(256)
matmul(const real* __restrict__ left, const real* __restrict__ right, real* result, int64 rows,
       int64 inner, int64 columns, int64 left_stride, int64 right_stride, int64 size) {
  const int64 i = get_thread_index() / LANES, global_row = i / columns, matrix = global_row / rows;
  const real* row = left + matrix * left_stride + global_row % rows * inner;
  const real* column = right + matrix * right_stride + i % columns;
  const int count = i < size ? inner : 0;
  real sum = 0;
#pragma unroll 8
  for (int k = threadIdx.x % LANES; k < count; k += LANES) sum += row[k] * column[k * columns];
  sum = sum_lanes<LANES>(sum);
  if (i < size && threadIdx.x % LANES == 0) result[i] = sum;
}

// Rank sort: a value's rank counts the values in its row that are smaller, or equal and earlier.
KERNEL(256) sort(const real* __restrict__ values, real* result, int64 length, int64 size) {
  const int64 i = get_thread_index() / LANES;
  const int column_index = i % length, count = i < size ? length : 0;
  const real *row = values + i - column_index, value = count ? row[column_index] : 0;
  int rank = 0;
#pragma unroll 8
  for (int k = threadIdx.x % LANES; k < count; k += LANES)
    rank += k < column_index ? row[k] <= value : row[k] < value;
  rank = sum_lanes<LANES>(rank);
  if (i < size && threadIdx.x % LANES == 0) result[i - column_index + rank] = value;
}
