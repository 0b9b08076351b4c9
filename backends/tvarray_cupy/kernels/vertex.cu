// The hybrid trainer's two passes, on patches of up to two axes that each fit in one tile. With
// STEP it computes `Backend.vertex_step`, and otherwise `Backend.vertex_curvature`.
#include "stencil.cuh"

KERNEL(THREADS)
vertex(const real* patches, const real* weight, real* field, real* variation, real* partials,
       Geometry geometry, double fraction) {
  Stencil tile(geometry, nullptr);
  if (tile.is_idle()) return;
  const Image image = tile.load_image(patches, 0);
  const Cells radius = tile.load_weight(weight, 0);
  Field dual = tile.load_field(field, 0);

  auto compute_gradient = [&](const Image& u) {
    Field gradient = {};
    tile.add_gradient(gradient, 1, u, u, 0);
    return gradient;
  };
  Field direction = compute_gradient(tile.add_divergence(image, dual, dual));
  EACH_CELL {
    const real square = dot_cell(direction, direction, 0, r, c);
    const real factor = square > 0 ? radius.at[r][c] * rsqrt(square) : real(0);
    EACH(a, RANK) EACH(k, CHANNELS) {
      real& component = direction.data[a][k].at[r][c];
      component = factor * component - dual.data[a][k].at[r][c];
    }
  }
  if (!STEP) {
    const Image change = tile.add_divergence(Image{}, direction, direction);
    tile.write_partial<1>(partials, 0, tile.sum_owned(compute_distance2(change, Image{})));
    return;
  }
  const real theta = fraction;
  EACH(a, RANK)
    EACH(k, CHANNELS) EACH_CELL
      dual.data[a][k].at[r][c] += theta * direction.data[a][k].at[r][c];
  tile.store_field(field, 0, dual);

  const Image u = tile.add_divergence(image, dual, dual);
  const Field gradient = compute_gradient(u);
  if (MAPPED) tile.store(variation + tile.item * geometry.pixels, 0, compute_norm(gradient));
  tile.write_partial<3>(partials, 0, tile.sum_owned(compute_dot(gradient, dual)));
  tile.write_partial<3>(partials, 1, tile.sum_owned(compute_distance2(u, image)));
  tile.write_partial<3>(partials, 2, tile.sum_owned(compute_norm(gradient)));
}
