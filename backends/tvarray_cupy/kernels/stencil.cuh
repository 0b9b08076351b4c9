// The TV stencil on a tile, for RANK axes and CHANNELS coupled channels. The last axis is x, the
// first is z if it is STREAMED through the tile, and any other is y. Cells outside the image hold
// zeros, and the masks in `Stencil` keep their fields at zero.
#include "tile.cuh"

constexpr int X = RANK - 1, Y = STREAMED, Z = 0;

struct Image {
  Cells data[CHANNELS];
};

struct Field {
  Cells data[RANK][CHANNELS];
};

struct Stencil : Tile {
  const real scale_z = g.scale[0], scale_y = g.scale[1], scale_x = g.scale[2];
  real masked_y[ROWS], masked_x[COLUMNS];  // 1 / spacing if a next cell exists, else zero

  DEVICE Stencil(const Geometry& geometry, const bool* active) : Tile(geometry, active) {
    EACH(r, ROWS) masked_y[r] = has_row(r) && has_row(r + 1) ? scale_y : real(0);
    EACH(c, COLUMNS) masked_x[c] = has_column(c) && has_column(c + 1) ? scale_x : real(0);
  }

  DEVICE int64 get_offset(int axis, int channel) const {
    return item * CHANNELS * g.pixels + (axis * g.component + channel * g.pixels);
  }

  DEVICE Image load_image(const real* image, int64 depth) const {
    Image loaded;
    EACH(k, CHANNELS) loaded.data[k] = load(image + get_offset(0, k), depth);
    return loaded;
  }

  DEVICE Field load_field(const real* field, int64 depth) const {
    Field loaded;
    EACH(a, RANK) EACH(k, CHANNELS) loaded.data[a][k] = load(field + get_offset(a, k), depth);
    return loaded;
  }

  DEVICE Cells load_weight(const real* weight, int64 depth) const {
    if (MAPPED) return load(weight + item * g.weight_stride, depth);
    Cells uniform;
    EACH_CELL uniform.at[r][c] = weight[item * g.weight_stride];
    return uniform;
  }

  DEVICE void store_field(real* field, int64 depth, const Field& values) const {
    EACH(a, RANK) EACH(k, CHANNELS) store(field + get_offset(a, k), depth, values.data[a][k]);
  }

  // Return `base` + div `field`. `previous` is the field in the preceding plane.
  DEVICE Image add_divergence(Image base, const Field& field, const Field& previous) {
    EACH(k, CHANNELS) {
      Cells& sum = base.data[k];
      const Cells left = shift_x<-1>(field.data[X][k]);
      EACH_CELL sum.at[r][c] += scale_x * (field.data[X][k].at[r][c] - left.at[r][c]);
      if constexpr (Y < X) {
        const Cells up = shift_y<-1>(field.data[Y][k]);
        EACH_CELL sum.at[r][c] += scale_y * (field.data[Y][k].at[r][c] - up.at[r][c]);
      }
      if constexpr (STREAMED) EACH_CELL
        sum.at[r][c] += scale_z * (field.data[Z][k].at[r][c] - previous.data[Z][k].at[r][c]);
    }
    return base;
  }

  // Add `step` * grad `u` to `field`. `u` is plane `depth`, and `next` is plane `depth` + 1.
  DEVICE void add_gradient(Field& field, real step, const Image& u, const Image& next,
                           int64 depth) {
    const real masked_z = (unsigned long long)depth < g.depth - 1 ? scale_z : real(0);
    EACH(k, CHANNELS) {
      const Cells &centre = u.data[k], right = shift_x<1>(centre);
      EACH_CELL field.data[X][k].at[r][c] +=
          step * masked_x[c] * (right.at[r][c] - centre.at[r][c]);
      if constexpr (Y < X) {
        const Cells down = shift_y<1>(centre);
        EACH_CELL field.data[Y][k].at[r][c] +=
            step * masked_y[r] * (down.at[r][c] - centre.at[r][c]);
      }
      if constexpr (STREAMED) EACH_CELL
        field.data[Z][k].at[r][c] += step * masked_z * (next.data[k].at[r][c] - centre.at[r][c]);
    }
  }
};

// Each norm couples all channels and NORM_AXES axes.
constexpr int NORM_AXES = ISOTROPIC ? RANK : 1;

// The dot product at cell (r, c), over NORM_AXES axes from `first`.
DEVICE real dot_cell(const Field& left, const Field& right, int first, int r, int c) {
  real sum = 0;
  EACH(a, NORM_AXES) EACH(k, CHANNELS) {
    const real product = left.data[first + a][k].at[r][c] * right.data[first + a][k].at[r][c];
    sum = a + k ? sum + product : product;
  }
  return sum;
}

DEVICE Cells compute_dot(const Field& left, const Field& right) {
  Cells sum = {};
  EACH_CELL EACH(n, RANK / NORM_AXES) sum.at[r][c] += dot_cell(left, right, n * NORM_AXES, r, c);
  return sum;
}

DEVICE Cells compute_norm(const Field& field) {
  Cells sum = {};
  EACH_CELL EACH(n, RANK / NORM_AXES)
    sum.at[r][c] += sqrt(dot_cell(field, field, n * NORM_AXES, r, c));
  return sum;
}

DEVICE Cells compute_distance2(const Image& left, const Image& right) {
  Cells sum = {};
  EACH_CELL EACH(k, CHANNELS) {
    const real difference = left.data[k].at[r][c] - right.data[k].at[r][c];
    sum.at[r][c] += difference * difference;
  }
  return sum;
}

DEVICE void project(Field& field, const Cells& radius) {
  EACH_CELL EACH(n, RANK / NORM_AXES) {
    const real factor =
        get_shrink_factor(dot_cell(field, field, n * NORM_AXES, r, c), radius.at[r][c]);
    EACH(a, NORM_AXES) EACH(k, CHANNELS) field.data[n * NORM_AXES + a][k].at[r][c] *= factor;
  }
}
