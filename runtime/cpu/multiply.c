/* The inner loop of every product and dense convolution. It follows the prelude, and PANEL, the
   number of vectors across a tile of sums, is defined before both. */

enum { TILE_ROWS = 6 };

/* A tile of sums stays in registers through the whole depth. */
INLINE void tile(int rows, int vectors, const f32 *a, idx a_row, idx a_step, const f32 *b,
                 f32 *sums, idx sums_row, idx depth, idx accumulates) {
#define EACH(i, n) _Pragma("GCC unroll 6") for (int i = 0; i < (n); i++)
  f32v held[TILE_ROWS][PANEL];
  EACH(i, rows) EACH(j, vectors)
    held[i][j] = accumulates ? *(f32v *)(sums + i * sums_row + j * LANES) : f32_all(0);
  const f32 *lower = a + 3 * a_row; /* two bases reach all rows by scaled addressing */
  _Pragma("GCC unroll 2") for (const f32 *end = b + depth * PANEL * LANES; b != end;
                               a += a_step, lower += a_step, b += PANEL * LANES) {
    f32v across[PANEL];
    EACH(j, vectors) across[j] = *(f32v *)(b + j * LANES);
    EACH(i, rows) {
      f32v factor = f32_all(i < 3 ? a[i * a_row] : lower[(i - 3) * a_row]);
      EACH(j, vectors) held[i][j] = f32_fma(factor, across[j], held[i][j]);
    }
  }
  EACH(i, rows) EACH(j, vectors) *(f32v *)(sums + i * sums_row + j * LANES) = held[i][j];
}

#define CASE(rows, vectors)                                                                        \
  case rows:                                                                                       \
    tile(rows, vectors, a, a_row, a_step, b, sums, sums_row, depth, accumulates);                  \
    break;
#define COLUMN(vectors)                                                                            \
  static NOINLINE void column_##vectors(const f32 *a, idx a_row, idx a_step, const f32 *b,         \
                                        f32 *sums, idx sums_row, idx rows, idx depth,              \
                                        idx accumulates) {                                         \
    for (idx taken; rows; rows -= taken, a += taken * a_row, sums += taken * sums_row) {           \
      /* A tile of one or two rows would have too few sums to hide their latency. */               \
      taken = rows == 7 || rows == 8 ? 4 : rows < TILE_ROWS ? rows : TILE_ROWS;                    \
      switch (taken) {                                                                             \
        CASE(1, vectors) CASE(2, vectors) CASE(3, vectors)                                         \
        CASE(4, vectors) CASE(5, vectors) CASE(6, vectors)                                         \
      }                                                                                            \
    }                                                                                              \
  }
COLUMN(1) COLUMN(2)
#if PANEL == 4
COLUMN(3) COLUMN(4)
static __typeof__(column_1) *const columns[] = {column_1, column_2, column_3, column_4};
#else
static __typeof__(column_1) *const columns[] = {column_1, column_2};
#endif

/* sums (+)= a b. Element (i, k) of `a` is at i * a_row + k * a_step. `b` is in panels of PANEL
   vectors, each with its rows one after another. */
void multiply_blocks(const f32 *a, idx a_row, idx a_step, const f32 *b, idx b_panel, f32 *sums,
                     idx sums_row, idx rows, idx depth, idx vectors, idx accumulates) {
  for (; vectors > 0; vectors -= PANEL, b += b_panel, sums += PANEL * LANES)
    columns[(vectors < PANEL ? vectors : PANEL) - 1](a, a_row, a_step, b, sums, sums_row, rows,
                                                     depth, accumulates);
}
