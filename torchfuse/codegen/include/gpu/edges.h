// Packs that are out of line with memory, or at the edge of a row. Only the lanes from `first` up
// to `stop` are wanted, and each aligned access takes UNIT lanes.
namespace tf {

template <int Size> struct Bits { using type = u64; };
template <> struct Bits<1> { using type = u8; };
template <> struct Bits<2> { using type = u16; };
template <> struct Bits<4> { using type = u32; };

// For the one pack that a tensor ends in. It is rare, so the loop is short and not quick.
template <int UNIT, class S> TF_INLINE Pack<S, UNIT> load_last(const S* from, int count) {
  using Lane = typename Bits<sizeof(S)>::type;
  u64 low = 0, high = 0;
#pragma unroll 1
  for (int lane = 0; lane < count; ++lane) {
    const u32 at = lane * 8 * sizeof(S);
    const u64 bits = u64(in_global(reinterpret_cast<const Lane*>(from) + lane)) << at % 64;
    if (at < 64) low |= bits;
    else high |= bits;
  }
  if constexpr (UNIT * sizeof(S) == 16) return bit_cast<Pack<S, UNIT>>(Pack<u64, 2>{{low, high}});
  else return bit_cast<Pack<S, UNIT>>(typename Bits<UNIT * sizeof(S)>::type(low));
}

// The tensor has at least `room` elements from `from` on.
template <int N, int UNIT, class S, class I, class J, class K = int>
TF_INLINE Pack<S, N> load_some(const S* from, I first, J stop, K room = N) {
  // As words, or bytes would be taken apart, and so waited for, in the branch that loads them.
  constexpr int BYTES = UNIT * sizeof(S), WORD = BYTES < 4 ? BYTES : 4;
  using Unit = Pack<typename Bits<WORD>::type, BYTES / WORD>;
  Pack<Unit, N / UNIT> units = {};
#pragma unroll
  for (int at = 0; at < N; at += UNIT)
    if (first < at + UNIT && at < stop) {
      Unit& unit = units[at / UNIT];
      if (UNIT == 1 || at + UNIT <= room) unit = bit_cast<Unit>(load<UNIT, true>(from + at));
      else unit = bit_cast<Unit>(load_last<UNIT>(from + at, stop < at + UNIT ? stop - at : UNIT));
    }
  return bit_cast<Pack<S, N>>(units);
}

// The first or last `count` bytes of an aligned pack, with a store for each bit of the count.
template <bool AtEnd, int Least, class Half>
TF_INLINE void store_edge(char* to, Half low, Half high, int count) {
  constexpr int HALF = sizeof(Half);
  const Half outer = AtEnd ? high : low, inner = AtEnd ? low : high;
  const bool is_filled = count & HALF;
  if (is_filled) in_global(reinterpret_cast<Half*>(to + AtEnd * HALF)) = outer;
  if constexpr (HALF > Least) {
    using Quarter = typename Bits<HALF / 2>::type;
    const Half rest = is_filled ? inner : outer;
    store_edge<AtEnd, Least>(to + (is_filled == AtEnd ? 0 : HALF), Quarter(rest),
                             Quarter(rest >> 4 * HALF), count);
  }
}

// Some lanes of one aligned pack, but not all. It is taken as two integers, which stay in registers.
template <class S, int N> TF_INLINE void store_part(S* to, Pack<S, N> pack, int first, int stop) {
  constexpr int SIZE = sizeof(S);
  using Lane = typename Bits<SIZE>::type;
  const auto halves = bit_cast<Pack<typename Bits<N / 2 * SIZE>::type, 2>>(pack);
  const auto low = halves[0], high = halves[1];
  char* const bytes = reinterpret_cast<char*>(to);
  if (first <= 0) {
    store_edge<false, SIZE>(bytes, low, high, stop * SIZE);
  } else if (N <= stop) {
    store_edge<true, SIZE>(bytes, low, high, (N - first) * SIZE);
  } else {
#pragma unroll 1
    for (int lane = first; lane < stop; ++lane)
      in_global(reinterpret_cast<Lane*>(to) + lane) =
          Lane((lane < N / 2 ? low : high) >> lane % (N / 2) * 8 * SIZE);
  }
}

template <int UNIT, class S, int N, class I, class J>
TF_INLINE void store_some(S* to, const Pack<S, N>& pack, I first, J stop) {
  const auto units = bit_cast<Pack<Pack<S, UNIT>, N / UNIT>>(pack);
#pragma unroll
  for (int at = 0; at < N; at += UNIT) {
    if (first <= at && at + UNIT <= stop) {
      store<true>(to + at, units[at / UNIT]);
    } else if constexpr (UNIT > 1) {
      if (first < at + UNIT && at < stop)
        store_part(to + at, units[at / UNIT], first < at ? 0 : first - at,
                   stop < at + UNIT ? stop - at : UNIT);
    }
  }
}

// N lanes from lane `by` < M - N on: by selects, since an index would put the pack in memory.
template <int N, class S, int M> TF_INLINE Pack<S, N> shifted(const Pack<S, M>& pack, int by) {
  constexpr int WORDS = M * sizeof(S) / 4, KEPT = N * sizeof(S) / 4;
  auto words = bit_cast<Pack<u32, WORDS>>(pack);
#ifdef TF_SM100
  // Its compiler cuts a load into narrow ones where some lanes go unused.
#pragma unroll
  for (int k = 0; k < WORDS; ++k) words[k] = dialect::opaque(words[k]);
#endif
  const u32 bytes = by * sizeof(S);
#pragma unroll
  for (int step = (WORDS - KEPT) / 2; step > 0 && 4 * step >= sizeof(S); step /= 2) {
#pragma unroll
    for (int k = 0; k < KEPT + step; ++k) {
      const u32 far = words[k + step], near = words[k];  // a choice of places would be an index
      words[k] = bytes & 4 * step ? far : near;
    }
  }
  Pack<u32, KEPT> kept;
#pragma unroll
  for (int k = 0; k < KEPT; ++k)
    kept[k] = sizeof(S) < 4 ? (u64(words[k + 1]) << 32 | words[k]) >> bytes % 4 * 8 : words[k];
  return bit_cast<Pack<S, N>>(kept);
}

// Stores up to `count` lanes at an offset that is out of line. Where the packs of neighbouring
// threads adjoin, each hands its first lanes back, so only the ends of such a run go in pieces.
// The whole warp must call it.
template <int UNIT, class S, int N, class I, class J>
TF_INLINE void store_relayed(S* to, I offset, const Pack<S, N>& pack, J count) {
  constexpr int WORDS = N * sizeof(S) / 4, HANDED = UNIT * sizeof(S) / 4;
  const u32 own = threadIdx.x % TF_WARP;
  const int before = own ^ (own - 1) % TF_WARP, after = own ^ (own + 1) % TF_WARP;
  const int lanes = count < 0 ? 0 : count < N ? count : N, head = -offset & (UNIT - 1);
  const bool hands = shuffle_xor(lanes == N ? offset + N : I(-1), before) == offset;
  const int taken = shuffle_xor(hands ? lanes : 0, after);
  const auto words = bit_cast<Pack<u32, WORDS>>(pack);
  Pack<u32, WORDS + HANDED> both;
#pragma unroll
  for (int k = 0; k < WORDS + HANDED; ++k)
    both[k] = k < WORDS ? words[k] : shuffle_xor(words[k - WORDS], after);
  if (!hands && head && lanes) {
    Pack<u32, 2 * HANDED> start = {};
#pragma unroll
    for (int k = 0; k < HANDED; ++k) start[HANDED + k] = words[k];
    store_part(to + (offset + head - UNIT), shifted<UNIT>(bit_cast<Pack<S, 2 * UNIT>>(start), head),
               UNIT - head, least(UNIT, UNIT - head + lanes));
  }
  store_some<UNIT>(to + (offset + head), shifted<N>(bit_cast<Pack<S, N + UNIT>>(both), head), 0,
                   lanes + taken - head);
}

// The block copies from[start + k] to tile[start % N + k], for k < length and packs of N lanes.
template <int THREADS, int CAPACITY, bool Aligned, class S, class I, class J>
TF_INLINE void run_in(S* tile, const S* from, I start, int length, J room) {
  constexpr int N = 16 / sizeof(S), STEPS = (CAPACITY / N + THREADS - 1) / THREADS;
  const int skew = start & (N - 1);
  Pack<S, N> held[STEPS];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int at = (step * THREADS + threadIdx.x) * N - skew;
    held[step] = load_some<N, Aligned ? N : 1>(from + (start + at), -at, length - at, room - at);
  }
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
    if (const int pack = step * THREADS + threadIdx.x; pack * N < skew + length)
      reinterpret_cast<Pack<S, N>*>(tile)[pack] = held[step];
}

template <int THREADS, int CAPACITY, bool Aligned, class S, class I>
TF_INLINE void run_out(const S* tile, S* to, I start, int length) {
  constexpr int N = 16 / sizeof(S);
  const int skew = start & (N - 1);
#pragma unroll 1
  for (int at = threadIdx.x * N - skew; at < length; at += THREADS * N) {
    const auto pack = *reinterpret_cast<const Pack<S, N>*>(tile + skew + at);
    store_some<Aligned ? N : 1>(to + (start + at), pack, -at, length - at);
  }
}

}  // namespace tf
