// In `layer.cu`, a TILE_HEIGHT x WARP tile of the dual synthesises a patch that is SIZE - 1 larger
// along each axis. Patches are laid out as (items, tiles_y, tiles_x, CHANNELS, PATCH).

constexpr int LINES = 4, THREADS = WARP * LINES, TILE_HEIGHT = LINES * ROWS;
constexpr int PATCH_HEIGHT = TILE_HEIGHT + SIZE - 1, PATCH_WIDTH = WARP + SIZE - 1;
constexpr int PATCH = PATCH_HEIGHT * PATCH_WIDTH;

DEVICE unsigned count_tiles(int64 length, int side) { return (length + side - 1) / side; }
