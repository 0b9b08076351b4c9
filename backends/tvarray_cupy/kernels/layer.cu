// One layer of the filter network, or the enabled stages of it: BLUR the activity, ANALYSE the
// image into the dual, CLIP the dual, and SYNTHESISE from it.
//
// A thread owns ROWS vertically adjacent pixels, and keeps their input and output windows in
// registers. The dual is therefore read and written once, one filter at a time, with CHUNK filters
// in shared memory. Lanes run along a row, so accesses are coalesced at any width. Each block loops
// over tiles. Their syntheses overlap, and `patches.cu` adds them.
#include "gate.cuh"
#include "patches.cuh"

constexpr int TAPS = CHANNELS * SIZE * SIZE, WINDOW_ROWS = ROWS + SIZE - 1;

struct alignas(16) Filter {
  real analysis[ANALYSE ? TAPS : 1], synthesis[SYNTHESISE ? TAPS : 1];
  real spread[GATE_SLOTS], gather[GATE_SLOTS], threshold;
};

// A thread's ROWS pixels, of which the first `valid` are inside the dual.
struct ThreadPixels {
  int rows, columns, y, x, valid;
  int64 item;

  DEVICE ThreadPixels(unsigned tile, int64 rows, int64 columns) : rows(rows), columns(columns) {
    const unsigned tiles_x = count_tiles(columns, WARP), tiles_y = count_tiles(rows, TILE_HEIGHT);
    item = tile / tiles_x / tiles_y;
    y = tile / tiles_x % tiles_y * TILE_HEIGHT + threadIdx.x / WARP * ROWS;
    x = tile % tiles_x * WARP + threadIdx.x % WARP;
    valid = x >= columns || y >= rows ? 0 : rows - y < ROWS ? rows - y : ROWS;
  }

  // The offset of the first pixel in plane `k`, where each item has `count` planes.
  DEVICE int64 get_index(int64 k, int64 count) const {
    return (item * count + k) * (rows * columns) + (y * columns + x);
  }

  DEVICE void load(real (&values)[ROWS], const real* first, bool enabled = true) const {
    EACH(r, ROWS) values[r] = enabled && r < valid ? first[r * columns] : 0;
  }

  DEVICE void store(real* first, const real (&values)[ROWS]) const {
    EACH(r, ROWS) if (r < valid) first[r * columns] = values[r];
  }
};

// The blur's taps from one plane of activity to all.
struct alignas(16) Taps {
  real at[GATE_SLOTS * 9];
};

// Convolve the activity, with zero padding.
DEVICE void blur_activity(real (&blurred)[GATE_SLOTS][ROWS], const ThreadPixels& pixels,
                      const real* __restrict__ activity, const Taps* taps) {
  const bool column[3] = {pixels.x > 0, true, pixels.x + 1 < pixels.columns};
  real window[GATE_SLOTS][ROWS + 2][3];
  EACH(r, ROWS + 2) {
    const bool row = pixels.valid && pixels.y + r > 0 && pixels.y + r <= pixels.rows;
    EACH(i, GATES) EACH(c, 3) {
      const real* centre = activity + pixels.get_index(i, GATES) + (r - 1) * pixels.columns;
      window[i][r][c] = row && column[c] ? centre[c - 1] : 0;
    }
  }
  EACH(i, GATES) EACH(j, GATES) EACH(a, 3) EACH(b, 3) EACH(r, ROWS) {
    blurred[j][r] += taps[i].at[(j * 3 + a) * 3 + b] * window[i][r + 2 - a][2 - b];
  }
}

// Overlap-add one channel of the block's windows into `patch`: within each warp, then across warps.
DEVICE void reduce_windows(real* patch, const real (&windows)[WINDOW_ROWS][SIZE]) {
  __shared__ real strips[LINES][WINDOW_ROWS][PATCH_WIDTH];
  const int lane = threadIdx.x % WARP;
  __syncthreads();
  EACH(a, WINDOW_ROWS) {
    real inside = windows[a][0], outside = 0;
    EACH(b, SIZE) if (b) {
      const real value = __shfl_sync(ALL_LANES, windows[a][b], lane + WARP - b);
      if (lane >= b) inside += value;
      else outside += value;
    }
    strips[threadIdx.x / WARP][a][lane] = inside;
    if (lane < SIZE - 1) strips[threadIdx.x / WARP][a][WARP + lane] = outside;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < PATCH; i += THREADS) {
    real sum = 0;
    EACH(line, LINES) {
      const unsigned offset = i - line * ROWS * PATCH_WIDTH;
      if (offset < WINDOW_ROWS * PATCH_WIDTH) sum += (&strips[line][0][0])[offset];
    }
    patch[i] = sum;
  }
}

// `onto` may be null, or alias `dual`. KEEP also writes `preactivation` and `blurred`. Offsets
// within a plane are 32-bit.
RESIDENT_KERNEL(THREADS, MIN_BLOCKS)
layer(const real* __restrict__ image, const real* onto, const real* __restrict__ activity,
      const real* __restrict__ analysis, const real* __restrict__ synthesis,
      const real* __restrict__ threshold, const real* __restrict__ spread,
      const real* __restrict__ gather, const real* __restrict__ blur, real* dual, real* gathered,
      real* preactivation, real* blurred, real* patches, int64 tile_count, int64 filter_count,
      int64 rows, int64 columns) {
  __shared__ Filter chunk[CHUNK];
  __shared__ Taps taps[GATE_SLOTS];
  const int filters = filter_count, plane = rows * columns;
  const int height = rows + SIZE - 1, width = columns + SIZE - 1;
  auto load_filters = [&](int start) {
    const int count = filters - start < CHUNK ? filters - start : CHUNK;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < count * TAPS; i += THREADS) {
      if (ANALYSE) chunk[i / TAPS].analysis[i % TAPS] = analysis[start * TAPS + i];
      if (SYNTHESISE) chunk[i / TAPS].synthesis[i % TAPS] = synthesis[start * TAPS + i];
    }
    for (int k = threadIdx.x; CLIP && k < count; k += THREADS) {
      chunk[k].threshold = threshold[start + k];
      EACH(j, GATES) chunk[k].spread[j] = spread[(start + k) * GATES + j];
      EACH(j, GATES) chunk[k].gather[j] = gather[j * filters + start + k];
    }
    __syncthreads();
  };
  for (int i = threadIdx.x; BLUR && i < GATES * GATES * 9; i += THREADS)
    taps[i / (GATE_SLOTS * 9)].at[i % (GATE_SLOTS * 9)] = blur[i];
  load_filters(0);

  for (unsigned tile = blockIdx.x; tile < tile_count; tile += gridDim.x) {
    const ThreadPixels pixels(tile, rows, columns);
    const real* source = onto + pixels.get_index(0, filters);
    real *target = dual + pixels.get_index(0, filters),
         *saved = preactivation + pixels.get_index(0, filters);
    real prefetched[PREFETCH][ROWS];  // the dual of the next PREFETCH filters
    EACH(k, PREFETCH) pixels.load(prefetched[k], source, onto && k < filters), source += plane;

    real before[GATE_SLOTS][ROWS] = {}, after[GATE_SLOTS][ROWS];
    if constexpr (BLUR) blur_activity(before, pixels, activity, taps);
    else EACH(j, GATES) pixels.load(before[j], activity + pixels.get_index(j, GATES));
    if (KEEP && BLUR) EACH(j, GATES) pixels.store(blurred + pixels.get_index(j, GATES), before[j]);
    EACH(j, GATES) EACH(r, ROWS) after[j][r] = before[j][r];

    real input[CHANNELS][WINDOW_ROWS][SIZE], output[CHANNELS][WINDOW_ROWS][SIZE] = {};
    if (ANALYSE) EACH(c, CHANNELS) EACH(a, WINDOW_ROWS) {
      const real* channel = image + (pixels.item * CHANNELS + c) * (height * width);
      const real* row = channel + ((pixels.y + a) * width + pixels.x);
      EACH(b, SIZE) input[c][a][b] = pixels.valid && a < pixels.valid + SIZE - 1 ? row[b] : 0;
    }

    auto apply_filter = [&](const Filter& filter, real (&slot)[ROWS], bool has_next) {
      real value[ROWS] = {};
      if (ANALYSE) EACH(c, CHANNELS) EACH(a, SIZE) EACH(b, SIZE) EACH(r, ROWS) {
        value[r] += filter.analysis[(c * SIZE + a) * SIZE + b] * input[c][r + a][b];
      }
      EACH(r, ROWS) value[r] += slot[r];
      pixels.load(slot, source, onto && has_next);
      if (KEEP) pixels.store(saved, value);
      if (CLIP) EACH(r, ROWS) {
        real drive = 0;
        EACH(j, GATES) drive += filter.spread[j] * before[j][r];
        EACH(j, GATES) after[j][r] += filter.gather[j] * fabs(value[r]);
        const real limit = r < pixels.valid ? filter.threshold * evaluate_gate(drive).factor : 0;
        value[r] = clip(value[r], -limit, limit);
      }
      if (ANALYSE) pixels.store(target, value);
      if (SYNTHESISE) EACH(c, CHANNELS) EACH(a, SIZE) EACH(b, SIZE) EACH(r, ROWS) {
        output[c][r + a][b] += filter.synthesis[(c * SIZE + a) * SIZE + b] * value[r];
      }
      source += plane, target += plane, saved += plane;
    };
    for (int start = 0; start < filters; start += CHUNK) {
      if (filters > CHUNK) load_filters(start);
      const int remaining = filters - start;
#pragma unroll 1
      for (int first = 0; first < CHUNK && first < remaining; first += PREFETCH) EACH(i, PREFETCH) {
          if (first + i < remaining)
            apply_filter(chunk[first + i], prefetched[i], first + i + PREFETCH < remaining);
      }
    }

    EACH(j, GATES) pixels.store(gathered + pixels.get_index(j, GATES), after[j]);
    if constexpr (SYNTHESISE)
      EACH(c, CHANNELS) reduce_windows(patches + (int64(tile) * CHANNELS + c) * PATCH, output[c]);
  }
}
