// Up to STEPS dual steps in one pass over memory or, with MEASURE, the primal result and its sums.
//
// The steps run on a tile in registers, and each invalidates one more cell of the halo. If
// STREAMED, the planes of a volume or the rows of a large image pass through a pipeline: stage k
// holds a plane until its successor arrives, then applies step k. FULL means that step_count ==
// STEPS, which lets the compiler interleave the stages. AVERAGED is `Step.averaged`.
#include "stencil.cuh"

struct Steps {
  real size[STEPS], momentum[STEPS];
};

struct Plane {
  Image image, u;
  Field dual, ahead;
  Cells weight;
};

RESIDENT_KERNEL(THREADS, MIN_BLOCKS)
dual(const real* image, const real* weight, const real* bounds, const bool* active,
     const real* dual_in, const real* ahead_in, real* dual_out, real* ahead_out, real* result,
     real* partials, Geometry geometry, int64 step_count, Steps table) {
  Stencil tile(geometry, active);
  if (tile.is_idle()) return;
  const int steps = FULL ? STEPS : step_count;
  const real lower = BOUNDED ? bounds[tile.item] : 0;
  const real upper = BOUNDED ? bounds[geometry.items + tile.item] : 0;
  const Cells constant_weight = MAPPED ? Cells{} : tile.load_weight(weight, 0);
  real sums[5] = {};

  auto load = [&](int64 z) {
    Plane plane = {};
    plane.image = tile.load_image(image, z);
    plane.dual = tile.load_field(dual_in, z);
    plane.ahead = MEASURE ? plane.dual : tile.load_field(ahead_in, z);
    if (MAPPED) plane.weight = tile.load_weight(weight, z);
    return plane;
  };
  auto store = [&](const Plane& plane, int64 z) {
    if (MEASURE) {
      EACH(k, CHANNELS) tile.store(result + tile.get_offset(0, k), z, plane.u.data[k]);
    } else {
      tile.store_field(dual_out, z, plane.dual);
      tile.store_field(ahead_out, z, plane.ahead);
    }
  };
  auto update_primal = [&](Plane& plane, const Plane& previous) {
    if constexpr (AVERAGED) plane.u = tile.add_divergence(plane.image, plane.dual, previous.dual);
    else plane.u = tile.add_divergence(plane.image, plane.ahead, previous.ahead);
    if (BOUNDED) EACH(k, CHANNELS) EACH_CELL {
      plane.u.data[k].at[r][c] = clip(plane.u.data[k].at[r][c], lower, upper);
    }
  };
  auto update_dual = [&](Plane& plane, const Image& next, int64 z, int step) {
    Field ascended = plane.ahead;
    tile.add_gradient(ascended, table.size[step], plane.u, next, z);
    project(ascended, MAPPED ? plane.weight : constant_weight);
    EACH(a, RANK) EACH(k, CHANNELS) EACH_CELL {
      const real projected = ascended.data[a][k].at[r][c];
      const real blended =
          projected + table.momentum[step] * (projected - plane.dual.data[a][k].at[r][c]);
      plane.dual.data[a][k].at[r][c] = AVERAGED ? blended : projected;
      plane.ahead.data[a][k].at[r][c] = AVERAGED ? projected : blended;
    }
  };
  auto accumulate_sums = [&](const Plane& plane, const Image& next, int64 z) {
    Field gradient = {};
    tile.add_gradient(gradient, 1, plane.u, next, z);
    Cells penalty = compute_norm(gradient), gap = compute_dot(gradient, plane.dual);
    EACH_CELL {
      penalty.at[r][c] *= (MAPPED ? plane.weight : constant_weight).at[r][c];
      gap.at[r][c] = penalty.at[r][c] - gap.at[r][c];
    }
    if (z < tile.z || z >= geometry.depth) return;
    sums[0] += tile.sum_owned(gap);
    sums[1] += tile.sum_owned(penalty);
    sums[2] += tile.sum_owned(compute_distance2(plane.u, plane.image));
    sums[3] += tile.sum_owned(compute_distance2(plane.u, Image{}));
    sums[4] += tile.sum_owned(compute_dot(plane.dual, plane.dual));
  };
  auto run_stage = [&](Plane& plane, const Image& next, int64 z, int step) {
    if (MEASURE) accumulate_sums(plane, next, z);
    else update_dual(plane, next, z, step);
  };

  if constexpr (!STREAMED) {
    Plane plane = load(0);
#pragma unroll 1
    for (int k = 0; k < (MEASURE ? 1 : steps); ++k) {
      update_primal(plane, plane);
      run_stage(plane, plane.u, 0, k);
    }
    store(plane, 0);
  } else {
    // All slabs iterate equally often, because slabs that share a warp shuffle together.
    const int warm_up = geometry.slabs > 1 ? STEPS : 0, iteration_count = geometry.slab + STEPS;
    Plane stages[STEPS] = {}, prefetched = load(tile.z - warm_up);
#pragma unroll 1
    for (int iteration = -warm_up; iteration < iteration_count; ++iteration) {
      const int64 z = tile.z + iteration;
      Plane plane = prefetched;
      prefetched = load(z + 1);  // Overlaps with the stages' arithmetic.
      EACH(k, STEPS) {
        if (MEASURE || k < steps) {
          update_primal(plane, stages[k]);
          run_stage(stages[k], plane.u, z - k - 1, k);
        }
        const Plane completed = stages[k];
        stages[k] = plane;
        plane = completed;
      }
      if (iteration >= STEPS && z - STEPS < geometry.depth) store(plane, z - STEPS);
    }
  }
  if (MEASURE) EACH(sum_index, 5) tile.write_partial<5>(partials, sum_index, sums[sum_index]);
}
