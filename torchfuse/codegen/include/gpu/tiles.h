// Tiles in shared memory, through which a block transposes. Their cells are single elements.
#include "edges.h"
namespace tf {

// Cells are left free after every 32 rows and columns, or packs 32 apart would meet in a bank.
template <int ROWS, int COLUMNS, int PITCH, int ROW_GAP, int COLUMN_GAP> struct Tile {
  template <int THREADS, int UNIT> static constexpr int STEPS =
      (ROWS * COLUMNS / UNIT + THREADS - 1) / THREADS;

  // A thread's pack of UNIT rows.
  template <int THREADS, int UNIT> struct At {
    int r, c;
    TF_INLINE At(int step) {
      const u32 pack = step * THREADS + threadIdx.x;
      r = pack % (ROWS / UNIT) * UNIT, c = pack / (ROWS / UNIT);
    }
    TF_INLINE int cell(int lane) const {
      return (r + lane) * PITCH + c + r / 32 * ROW_GAP + c / 32 * COLUMN_GAP;
    }
  };
};

// The block copies from[start + r + c * stride] to the cell of r and c, then meets at a barrier.
// Unless its packs are `Whole`, each is cut from the two around it; `from` has `room` elements.
// Before a tile is filled a second time, its readers need a barrier of their own.
template <class Shape, int THREADS, int UNIT, bool Whole, class T, class S, class I, class J, class K>
TF_INLINE void tile_in(T* tile, const S* from, I start, J stride, int rows, int columns, K room) {
  using At = typename Shape::template At<THREADS, UNIT>;
  constexpr int STEPS = Shape::template STEPS<THREADS, UNIT>, N = Whole ? UNIT : 2 * UNIT;
  Pack<S, N> held[STEPS] = {};  // every load is issued before the first one is waited for
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    if (const At at(step); at.r < rows && at.c < columns) {
      const auto offset = start + at.r + at.c * stride;
      const int skew = offset & (UNIT - 1);
      if constexpr (Whole) held[step] = load<UNIT, true>(from + offset);
      else
        held[step] = load_some<N, UNIT>(from + (offset - skew), skew,
                                        skew + least(UNIT, rows - at.r), room - offset + skew);
    }
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    if (const At at(step); at.r < rows && at.c < columns) {
      Pack<S, UNIT> pack;
      if constexpr (Whole) pack = held[step];
      else pack = shifted<UNIT>(held[step], (start + at.c * stride) & (UNIT - 1));
#pragma unroll
      for (int lane = 0; lane < UNIT; ++lane) tile[at.cell(lane)] = narrow<T>(widen(pack, lane));
    }
  __syncthreads();
}

// The block meets at a barrier, then copies the cell of r and c to to[start + r + c * stride].
template <class Shape, int THREADS, int UNIT, bool Whole, class T, class S, class I, class J>
TF_INLINE void tile_out(const T* tile, S* to, I start, J stride, int rows, int columns) {
  using At = typename Shape::template At<THREADS, UNIT>;
  to = dialect::opaque(to);  // NVRTC stores lane by lane if it can look into some addresses
  __syncthreads();
#pragma unroll
  for (int step = 0; step < Shape::template STEPS<THREADS, UNIT>; ++step) {
    const At at(step);
    const bool exists = at.r < rows && at.c < columns;
    const auto offset = start + at.r + at.c * stride;
    Pack<S, UNIT> pack = {};
    if (exists) {
#pragma unroll
      for (int lane = 0; lane < UNIT; ++lane) pack[lane] = narrow<S>(widen(tile[at.cell(lane)]));
      if constexpr (Whole) store<true>(to + offset, pack);
    }
    if constexpr (!Whole) store_relayed<UNIT>(to, offset, pack, exists ? rows - at.r : 0);
  }
}

}  // namespace tf
