// A complete gated layer on tensor cores, with the same tiles and outputs as `layer.cu`.
//
// A warp owns one row of a tile, and each stage multiplies its pixels' planes by a matrix. A
// correlation is one product per filter column, over lines: one line per channel and filter row.
#include "gate.cuh"
#include "patches.cuh"
#include "tensor.cuh"

constexpr int PITCH = WARP + 4;  // Fits the widest filter, with few bank conflicts.
constexpr int DUAL_BLOCKS = count_blocks(FILTERS), GATE_BLOCKS = count_blocks(GATES);
constexpr int LINE_BLOCKS = count_blocks(CHANNELS * SIZE), TAPS = CHANNELS * SIZE * SIZE;

// The region of PLANES planes that a tile's SIDE x SIDE filters read, in shared memory.
template <int PLANES, int SIDE>
struct Window {
  static constexpr int BLOCKS = count_blocks(PLANES * SIDE), HEIGHT = TILE_HEIGHT + SIDE - 1;
  real at[PLANES][HEIGHT][PITCH];

  // A warp loads every fourth plane. A lane loads one column, and one value of the right margin.
  static constexpr int WARP_PLANES = (PLANES + LINES - 1) / LINES;
  using Staging = real[WARP_PLANES][HEIGHT + 1];

  template <class Visit>
  static DEVICE void visit_lane_values(Visit visit) {
    const int lane = threadIdx.x % WARP;
    EACH(i, WARP_PLANES) EACH(j, HEIGHT + 1) {
      const int plane = threadIdx.x / WARP + i * LINES;
      const int a = j < HEIGHT ? j : lane % HEIGHT, b = j < HEIGHT ? lane : WARP + lane / HEIGHT;
      if (plane < PLANES && b < WARP + SIDE - 1) visit(i, j, plane, a, b);
    }
  }

  static DEVICE void fetch(Staging& to, const real* planes, int top, int left, int height,
                           int width) {
    visit_lane_values([&](int i, int j, int64 plane, int a, int b) {
      const unsigned y = top + a, x = left + b;
      to[i][j] = y < height && x < width ? (planes + plane * (height * width))[y * width + x] : 0;
    });
  }

  DEVICE void store(const Staging& from) {
    visit_lane_values([&](int i, int j, int plane, int a, int b) { at[plane][a][b] = from[i][j]; });
  }

  template <int TO>
  DEVICE void correlate(Block (&sums)[TO], const Matrix<SIDE * BLOCKS, TO>& bank) const {
    EACH(b, SIDE) EACH(block, BLOCKS) {
      Block lines;
      EACH_ENTRY {
        const int line = get_plane(block, e), a = threadIdx.x / WARP + line % SIDE;
        lines.at[p][e] = line < PLANES * SIDE ? at[line / SIDE][a][get_pixel(p) + b] : 0;
      }
      multiply_add(sums, lines, bank.at[b * BLOCKS + block]);
    }
  }
};

// A filter's tap, indexed by column and then by line. Lines are zero-padded to whole blocks.
DEVICE real get_tap(const real* bank, int filter, int tap) {
  const int b = tap / (8 * LINE_BLOCKS), line = tap % (8 * LINE_BLOCKS);
  return filter < FILTERS && line < CHANNELS * SIZE ? bank[filter * TAPS + line * SIZE + b] : 0;
}

// Overlap-add the block's synthesis into `patch`: within each warp's `strips`, then across warps.
using Strips = real[LINES][8 * LINE_BLOCKS][PITCH];
DEVICE void reduce_strips(real* patch, Strips& strips, const Block (&output)[SIZE * LINE_BLOCKS]) {
  const int warp = threadIdx.x / WARP;
  __syncthreads();  // The strips alias the windows.
  for (int i = threadIdx.x % WARP; i < 8 * LINE_BLOCKS * PITCH; i += WARP)
    strips[warp][i / PITCH][i % PITCH] = 0;
  EACH(b, SIZE) {
    __syncwarp();
    EACH(block, LINE_BLOCKS) EACH_ENTRY {
      strips[warp][get_plane(block, e)][get_pixel(p) + b] +=
          output[b * LINE_BLOCKS + block].at[p][e];
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < CHANNELS * PATCH; i += THREADS) {
    real sum = 0;
    EACH(row, LINES) {
      const unsigned a = i % PATCH / PATCH_WIDTH - row;
      if (a < SIZE) sum += strips[row][i / PATCH * SIZE + a][i % PATCH_WIDTH];
    }
    patch[i] = sum;
  }
}

RESIDENT_KERNEL(THREADS, MIN_BLOCKS)
tensor_layer(const real* __restrict__ image, const real* onto, const real* __restrict__ activity,
             const real* __restrict__ analysis, const real* __restrict__ synthesis,
             const real* __restrict__ threshold, const real* __restrict__ spread,
             const real* __restrict__ gather, const real* __restrict__ blur, real* dual,
             real* gathered, real* patches, int64 tile_count, int64 rows, int64 columns) {
  using ImageWindow = Window<CHANNELS, SIZE>;
  using ActivityWindow = Window<GATES, 3>;
  __shared__ Matrix<SIZE * LINE_BLOCKS, DUAL_BLOCKS> analysis_matrix;
  __shared__ Matrix<DUAL_BLOCKS, SIZE * LINE_BLOCKS> synthesis_matrix;
  __shared__ Matrix<3 * ActivityWindow::BLOCKS, GATE_BLOCKS> blur_matrix;
  __shared__ Matrix<GATE_BLOCKS, 1> spread_matrix[DUAL_BLOCKS];
  __shared__ Matrix<DUAL_BLOCKS, GATE_BLOCKS> gather_matrix;
  __shared__ union {
    struct {
      ImageWindow image_window;
      ActivityWindow activity_window;
    } windows;
    Strips strips;
  } shared;

  analysis_matrix.fill([&](int tap, int k) { return get_tap(analysis, k, tap); });
  synthesis_matrix.fill([&](int k, int tap) { return get_tap(synthesis, k, tap); });
  gather_matrix.fill(
      [&](int k, int j) { return k < FILTERS && j < GATES ? gather[j * FILTERS + k] : 0; });
  EACH(block, DUAL_BLOCKS) spread_matrix[block].fill([&](int j, int k) {
    return 8 * block + k < FILTERS && j < GATES ? spread[(8 * block + k) * GATES + j] : 0;
  });
  blur_matrix.fill([&](int tap, int j) {  // The blur is a convolution, so its taps are reversed.
    const int b = tap / (8 * ActivityWindow::BLOCKS), i = tap % (8 * ActivityWindow::BLOCKS) / 3;
    const int a = tap % (8 * ActivityWindow::BLOCKS) % 3;
    return i < GATES && j < GATES ? blur[(i * GATES + j) * 9 + 8 - (3 * a + b)] : 0;
  });

  const unsigned tiles_x = count_tiles(columns, WARP), tiles_y = count_tiles(rows, TILE_HEIGHT);
  const int height = rows + SIZE - 1, width = columns + SIZE - 1;
  const int64 plane = rows * columns;
  for (unsigned tile = blockIdx.x; tile < tile_count; tile += gridDim.x) {
    const int64 item = tile / tiles_x / tiles_y;
    const int top = tile / tiles_x % tiles_y * TILE_HEIGHT, left = tile % tiles_x * WARP;
    const int y = top + threadIdx.x / WARP, first = y * columns + left;
    auto is_inside = [&](int p) { return y < rows && left + get_pixel(p) < columns; };
    auto get_index = [&](int k, int count, int p) {
      return (item * count + k) * plane + first + get_pixel(p);
    };

    ImageWindow::Staging image_window = {};
    ActivityWindow::Staging activity_window = {};
    ActivityWindow::fetch(activity_window, activity + item * GATES * plane, top - 1, left - 1, rows,
                          columns);
    ImageWindow::fetch(image_window, image + item * CHANNELS * height * width, top, left, height,
                       width);
    Block z[DUAL_BLOCKS];  // Loading it overlaps with the blur.
    EACH(block, DUAL_BLOCKS) EACH_ENTRY {
      const int k = get_plane(block, e);
      z[block].at[p][e] = onto && is_inside(p) && k < FILTERS ? onto[get_index(k, FILTERS, p)] : 0;
    }
    __syncthreads();
    shared.windows.activity_window.store(activity_window),
        shared.windows.image_window.store(image_window);
    __syncthreads();
    Block before[GATE_BLOCKS] = {}, after[GATE_BLOCKS];
    shared.windows.activity_window.correlate(before, blur_matrix);
    shared.windows.image_window.correlate(z, analysis_matrix);
    EACH(j, GATE_BLOCKS) after[j] = before[j];

    EACH(block, DUAL_BLOCKS) {
      Block magnitude, drive[1] = {};
      EACH_ENTRY magnitude.at[p][e] = fabs(z[block].at[p][e]);
      multiply_add(after, magnitude, gather_matrix.at[block]);
      EACH(j, GATE_BLOCKS) multiply_add(drive, before[j], spread_matrix[block].at[j]);
      EACH_ENTRY {
        const int k = get_plane(block, e);
        const bool valid = is_inside(p) && k < FILTERS;
        const real limit = valid ? threshold[k] * evaluate_gate(drive[0].at[p][e]).factor : 0;
        z[block].at[p][e] = clip(z[block].at[p][e], -limit, limit);
        if (valid) dual[get_index(k, FILTERS, p)] = z[block].at[p][e];
      }
    }
    EACH(block, GATE_BLOCKS) EACH_ENTRY {
      const int j = get_plane(block, e);
      if (is_inside(p) && j < GATES) gathered[get_index(j, GATES, p)] = after[block].at[p][e];
    }

    Block output[SIZE * LINE_BLOCKS] = {};
    EACH(block, DUAL_BLOCKS) multiply_add(output, z[block], synthesis_matrix.at[block]);
    reduce_strips(patches + int64(tile) * CHANNELS * PATCH, shared.strips, output);
  }
}
