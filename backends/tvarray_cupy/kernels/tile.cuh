// A 2-D tile in registers. Each of LANES x LINES threads holds ROWS x COLUMNS cells, and reads
// neighbouring cells by warp shuffle, or through shared memory across warps. A block has TILES
// tiles if each fits in a warp. Tiles overlap by a halo, which they compute but do not store. Loads
// and stores are PACK cells wide; PACK divides the image width and the halo.
#include "common.cuh"

constexpr int TILE_THREADS = LANES * LINES;
constexpr int THREADS = TILE_THREADS * TILES;
constexpr int SUM_LANES = TILE_THREADS < WARP ? TILE_THREADS : WARP;
constexpr int SHARED_PACK = COLUMNS < MAX_PACK ? COLUMNS : MAX_PACK;
constexpr int PACKS = COLUMNS / PACK;

#define EACH_CELL EACH(r, ROWS) EACH(c, COLUMNS)

struct Cells {
  real at[ROWS][COLUMNS];
};

// Must match the layout in `tiling.plan_tiling`.
struct Geometry {
  int64 items, depth, height, width;
  int64 plane, pixels, component, weight_stride;  // strides of z, channel, axis and item
  int64 slab, halo_y, halo_x;
  int64 slabs, tiles_y, tiles_x;
  real scale[4];  // 1 / spacing in z, y and x, then padding
};

struct Tile {
  const Geometry g;
  unsigned index;
  int lane, line;
  int64 item, z;                            // z is the first plane of the slab
  int64 origin;                             // offset of the thread's first cell in a plane
  unsigned row_mask, column_mask;           // bit i: local row or column i is in the image
  bool is_active;                           // false past the last item, and for masked items
  unsigned valid_mask = 0, owned_mask = 0;  // bit per pack: in the image; stored by this thread
  int parity = 0;

  DEVICE Tile(const Geometry& geometry, const bool* active) : g(geometry) {
    lane = threadIdx.x % LANES, line = threadIdx.x / LANES % LINES;
    unsigned remainder = index = blockIdx.x * TILES + threadIdx.x / TILE_THREADS;
    auto pop_digit = [&](unsigned count) {
      unsigned digit = remainder % count;
      remainder /= count;
      return digit;
    };
    const int64 x =
        pop_digit(g.tiles_x) * (LANES * COLUMNS - 2 * g.halo_x) - g.halo_x + lane * COLUMNS;
    const int64 y = pop_digit(g.tiles_y) * (LINES * ROWS - 2 * g.halo_y) - g.halo_y + line * ROWS;
    z = pop_digit(g.slabs) * g.slab;
    item = remainder < g.items ? remainder : 0;
    is_active = remainder < g.items && (!active || active[item]);
    origin = y * g.width + x;
    row_mask = make_range_mask(y, g.height), column_mask = make_range_mask(x, g.width);
    const int top = g.halo_y, left = g.halo_x;
    EACH(r, ROWS) EACH(p, PACKS) {
      const int row = line * ROWS + r, column = lane * COLUMNS + p * PACK;
      const bool in_image = has_row(r) && has_column(p * PACK);
      const bool in_core = row >= top && row < LINES * ROWS - top && column >= left &&
                         column < LANES * COLUMNS - left;
      valid_mask |= unsigned(in_image) << (r * PACKS + p);
      owned_mask |= unsigned(in_image && in_core && is_active) << (r * PACKS + p);
    }
  }

  // Whether all threads that synchronise with this one are inactive, so that it may return.
  DEVICE bool is_idle() const {
    return TILES == 1 ? !is_active : !__any_sync(ALL_LANES, is_active);
  }

  // Bit i is set if 0 <= first + i < length.
  static DEVICE unsigned make_range_mask(int64 first, int64 length) {
    auto mask_below = [](int64 count) {
      return count > 31 ? ~0u : count > 0 ? (1u << count) - 1 : 0;
    };
    return mask_below(length - first) & ~mask_below(-first);
  }

  DEVICE bool has_row(int r) const { return row_mask >> r & 1; }
  DEVICE bool has_column(int c) const { return column_mask >> c & 1; }
  DEVICE bool has_plane(int64 depth) const { return (unsigned long long)depth < g.depth; }

  // Load plane `depth` of a volume. Cells outside the volume are zero.
  DEVICE Cells load(const real* volume, int64 depth) const {
    const unsigned enabled = has_plane(depth) ? valid_mask : 0;
    const real* first = volume + (depth * g.plane + origin);
    Cells cells;
    EACH(r, ROWS) EACH(p, PACKS) {
      Pack<PACK> pack = {};
      if (enabled >> (r * PACKS + p) & 1) pack = ((const Pack<PACK>*)(first + r * g.width))[p];
      EACH(c, PACK) cells.at[r][p * PACK + c] = pack.at[c];
    }
    return cells;
  }

  DEVICE void store(real* volume, int64 depth, const Cells& cells) const {
    real* first = volume + (depth * g.plane + origin);
    EACH(r, ROWS) EACH(p, PACKS) {
      Pack<PACK> pack;
      EACH(c, PACK) pack.at[c] = cells.at[r][p * PACK + c];
      if (owned_mask >> (r * PACKS + p) & 1) store_pack(first + r * g.width + p * PACK, pack.at);
    }
  }

  // The left (SIDE = -1) or right (SIDE = 1) neighbour of each cell. Wrapping around the tile is
  // safe: its edge is either halo or the image border, which the stencil masks.
  template <int SIDE>
  DEVICE Cells shift_x(const Cells& cells) const {
    Cells shifted;
    EACH(r, ROWS) {
      const real sent = cells.at[r][SIDE < 0 ? COLUMNS - 1 : 0];
      const real edge = __shfl_sync(ALL_LANES, sent, lane + LANES + SIDE, LANES);
      EACH(c, COLUMNS) {
        const bool is_local = c + SIDE >= 0 && c + SIDE < COLUMNS;
        shifted.at[r][c] = is_local ? cells.at[r][is_local ? c + SIDE : c] : edge;
      }
    }
    return shifted;
  }

  // The upper (SIDE = -1) or lower (SIDE = 1) neighbour of each cell.
  template <int SIDE>
  DEVICE Cells shift_y(const Cells& cells) {
    const unsigned source_thread = (threadIdx.x + (TILE_THREADS + SIDE * LANES)) % TILE_THREADS;
    const real(&sent)[COLUMNS] = cells.at[SIDE < 0 ? ROWS - 1 : 0];
    real edge[COLUMNS];
    if constexpr (TILE_THREADS > WARP) exchange_shared(sent, edge, source_thread);
    else EACH(c, COLUMNS) edge[c] = __shfl_sync(ALL_LANES, sent[c], source_thread, TILE_THREADS);
    Cells shifted;
    EACH_CELL {
      const bool is_local = r + SIDE >= 0 && r + SIDE < ROWS;
      shifted.at[r][c] = is_local ? cells.at[is_local ? r + SIDE : r][c] : edge[c];
    }
    return shifted;
  }

  // Double buffering, so that one barrier orders both these writes and the previous reads.
  DEVICE void exchange_shared(const real (&sent)[COLUMNS], real (&received)[COLUMNS],
                              unsigned source_thread) {
    __shared__ Pack<SHARED_PACK> buffers[2][COLUMNS / SHARED_PACK][THREADS];
    parity ^= 1;
    EACH(p, COLUMNS / SHARED_PACK) {
      Pack<SHARED_PACK> pack;
      EACH(c, SHARED_PACK) pack.at[c] = sent[p * SHARED_PACK + c];
      buffers[parity][p][threadIdx.x] = pack;
    }
    __syncthreads();
    EACH(p, COLUMNS / SHARED_PACK) {
      const Pack<SHARED_PACK> pack = buffers[parity][p][source_thread];
      EACH(c, SHARED_PACK) received[p * SHARED_PACK + c] = pack.at[c];
    }
  }

  DEVICE real sum_owned(const Cells& cells) const {
    real sum = 0;
    EACH_CELL sum += owned_mask >> (r * PACKS + c / PACK) & 1 ? cells.at[r][c] : real(0);
    return sum;
  }

  // Write each warp's sum of `value` to `partials`, which is (partial_count, SUMS, items).
  template <int SUMS>
  DEVICE void write_partial(real* partials, int sum_index, real value) const {
    const int64 tile = index - item * g.slabs * g.tiles_y * g.tiles_x;
    const int64 partial_index =
        tile * (TILE_THREADS / SUM_LANES) + threadIdx.x % TILE_THREADS / SUM_LANES;
    value = sum_lanes<SUM_LANES>(value);
    if (is_active && threadIdx.x % SUM_LANES == 0)
      partials[(partial_index * SUMS + sum_index) * g.items + item] = value;
  }
};
