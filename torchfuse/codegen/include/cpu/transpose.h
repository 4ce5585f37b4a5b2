// Transposes a tile from memory to memory, through squares in registers.
namespace tf {

// Interleaves the low or high elements of two vectors of N, within each group of Side.
template <int N, int Side, int High> struct Interleave {
  static constexpr int source(int i) {
    return i % 2 * N + i / Side * Side + High * Side / 2 + i % Side / 2;
  }
};
// Transposes each of the Side x Side squares that lie next to each other in these rows.
template <class R, int Side> TF_INLINE void transpose_squares(R (&rows)[Side]) {
  constexpr int n = sizeof(R) / sizeof rows[0][0];
#pragma GCC unroll 4
  for (int round = 1; round < Side; round *= 2) {
    R mixed[Side];
#pragma GCC unroll 8
    for (int i = 0; i < Side / 2; ++i) {
      const R upper = rows[i], lower = rows[i + Side / 2];
      mixed[2 * i] = shuffle<Interleave<n, Side, 0>>(upper, lower, Counting<n>{});
      mixed[2 * i + 1] = shuffle<Interleave<n, Side, 1>>(upper, lower, Counting<n>{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < Side; ++i) rows[i] = mixed[i];
  }
}

// Goes by blocks of Height rows and Side columns, or by smaller ones if the tile is too thin.
// A block that is twice as high as wide puts a row from each of its squares in one AVX register.
template <class T, int Side, int Height>
static void transpose_blocks(T* to, i64 to_pitch, const T* from, i64 from_pitch, i64 rows,
                             i64 columns) {
  if (rows < Height || columns < Side) {
    constexpr int side = Height > Side ? Side : Side / 2;
    if constexpr (side >= 4 && side * sizeof(T) >= 8)
      transpose_blocks<T, side, side>(to, to_pitch, from, from_pitch, rows, columns);
    else if (rows < columns)
      for (i64 r = 0; r < rows; ++r)
        for (i64 c = 0; c < columns; ++c)
          write(to + c * to_pitch + r, read(from + r * from_pitch + c));
    else
      for (i64 c = 0; c < columns; ++c)
        for (i64 r = 0; r < rows; ++r)
          write(to + c * to_pitch + r, read(from + r * from_pitch + c));
    return;
  }
  // GCC 12 overlooks what an asm reads, and would drop the caller's stores to a local array.
  asm volatile("" ::: "memory");
  for (i64 next_row = 0; next_row < rows; next_row += Height)
    for (i64 next_column = 0; next_column < columns; next_column += Side) {
      // A ragged edge is covered by a block that overlaps the one before.
      const i64 r = least(next_row, rows - Height), c = least(next_column, columns - Side);
      const T *upper = from + r * from_pitch + c, *lower = upper + Side * from_pitch;
      T* column = to + c * to_pitch + r;
      Raw<T, Height> block[Side];
#pragma GCC unroll 16
      for (int i = 0; i < Side; ++i, upper += from_pitch, lower += from_pitch) {
        if constexpr (Height == Side) block[i] = load_raw<Raw<T, Height>>(upper);
        else
          TF_AVX("vmovdqu %1, %x0; vinserti128 $1, %2, %0, %0" : "=x"(block[i])
                 : "m"(*(const Span<16>*)upper), "m"(*(const Span<16>*)lower));
      }
      transpose_squares(block);
#pragma GCC unroll 16
      for (int i = 0; i < Side; ++i, column += to_pitch)
        __builtin_memcpy(column, block + i, sizeof block[i]);
    }
}

// to[c * to_pitch + r] = from[r * from_pitch + c]. The two must not overlap.
template <class S>
TF_INLINE void transpose(S* to, i64 to_pitch, const S* from, i64 from_pitch, i64 rows,
                         i64 columns) {
  using T = typename Element<sizeof(S)>::type;
  // AVX-512 takes a whole cache line of each row, and can mix any lanes of two registers.
  constexpr bool by_lines = TF_AVX_BYTES == 64 && sizeof(T) >= 4;
  constexpr int side = (by_lines ? 64 : 16) / sizeof(T);
  constexpr int height = TF_AVX_BYTES > 0 && !by_lines ? 2 * side : side;
  transpose_blocks<T, side, height>((T*)to, to_pitch, (const T*)from, from_pitch, rows, columns);
}

}  // namespace tf
