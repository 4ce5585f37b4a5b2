// Between memory and Vec: whole, partial and scattered accesses, and narrow floats.
namespace tf {

template <class S> struct ValueOf { using type = S; };
template <> struct ValueOf<f16> { using type = f32; };
template <> struct ValueOf<bf16> { using type = f32; };
template <int Fraction, int Bias> struct ValueOf<Float8<Fraction, Bias>> { using type = f32; };
template <class S> using Value = typename ValueOf<S>::type;

// The integer that moves an element's bits.
template <int Size> struct Element { using type = typename Wrapping<Size>::type; };
template <> struct Element<1> { using type = u8; };
template <> struct Element<2> { using type = u16; };

// Elements as they lie in memory, at the low end of a register.
template <int Bytes> using Packed = Raw<u64, (Bytes < 16 ? 2 : Bytes / 8)>;
template <int Bytes> struct Span { char bytes[Bytes]; };

template <class R> TF_INLINE R load_raw(const void* p, u64 bytes = sizeof(R)) {
  R raw{};
  __builtin_memcpy(&raw, p, bytes);
  return raw;
}
template <int Bytes> TF_INLINE Packed<Bytes> load_packed(const void* p) {
  if constexpr (Bytes < 16) return Packed<Bytes>{load_raw<u64>(p, Bytes), 0};
  else return load_raw<Packed<Bytes>>(p);
}

// The first `bytes` < Limit <= 8 bytes, in one move for each bit of that count.
template <int Limit> TF_INLINE u64 load_word(const char* p, u64 bytes) {
  constexpr int half = Limit / 2;
  u64 rest = 0;
  if constexpr (half > 1) rest = load_word<half>(p + (bytes & half), bytes);
  return bytes & half ? load_raw<u64>(p, half) | rest << 8 * half : rest;
}
template <int Limit> TF_INLINE void store_word(char* p, u64 word, u64 bytes) {
  constexpr int half = Limit / 2;
  if (bytes & half) __builtin_memcpy(p, &word, half), p += half, word >>= 8 * half;
  if constexpr (half > 1) store_word<half>(p, word, bytes);
}

// The first count < N elements of Size bytes each, and zeros after them.
template <int Size, int N> TF_INLINE Packed<Size * N> load_first(const void* from, u64 count) {
  constexpr int full = Size * N;
  const char* p = (const char*)from;
  const u64 bytes = Size * count;
  Packed<full> packed;
  if constexpr (TF_AVX_BYTES == 64 && full <= 64)
    TF_AVX("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(packed)
           : "m"(*(const Span<sizeof packed>*)p), "Yk"((1ull << bytes) - 1));
  else if constexpr (Size >= 4 && fills_avx_register(full))
    TF_AVX("vpmaskmovd %1, %2, %0" : "=x"(packed)
           : "m"(*(const Span<full>*)p), "x"(iota<i32, full / 4>().raw < i32(bytes / 4)));
  else if constexpr (Size == 1 && full == 32) {
    const auto rest = load_first<1, 16>(p + (bytes & 16), bytes & 15);
    packed = bytes & 16 ? Packed<32>{load_raw<u64>(p), load_raw<u64>(p + 8), rest[0], rest[1]}
                        : Packed<32>{rest[0], rest[1], 0, 0};
  } else if constexpr (full > 16) packed = load_raw<Packed<full>>(p, bytes);
  else {
    const u64 rest = load_word<8>(p + (bytes & 8), bytes);
    packed = bytes & 8 ? Packed<full>{load_raw<u64>(p), rest} : Packed<full>{rest, 0};
  }
  return packed;
}

// Writes the first bytes < sizeof packed. AVX2's masked stores are slow on AMD, so go by halves.
template <class P> TF_INLINE void store_first(void* to, P packed, u64 bytes) {
  constexpr int half = sizeof(P) / 2;
  char* p = (char*)to;
  if constexpr (TF_AVX_BYTES == 64 && sizeof(P) <= 64)
    TF_AVX("vmovdqu8 %1, %0%{%2%}" : "+m"(*(Span<sizeof(P)>*)p)
           : "v"(packed), "Yk"((1ull << bytes) - 1));
  else if constexpr (half == 8) {
    u64 rest = packed[0];
    if (bytes & 8) __builtin_memcpy(p, &rest, 8), p += 8, rest = packed[1];
    store_word<8>(p, rest, bytes);
  } else {
    using Half = Packed<half>;
    Half rest = part<Half>(packed, 0);
    if (bytes & half) __builtin_memcpy(p, &rest, half), p += half, rest = part<Half>(packed, 1);
    store_first(p, rest, bytes % half);
  }
}

// Extends 1- or 2-byte integers to 32 bits. GCC's own conversion goes by halves or by lanes.
template <class T, int N> TF_INLINE Raw<i32, N> widen(Packed<sizeof(T) * N> packed) {
  Raw<i32, N> wide;
  if constexpr (!fills_avx_register(4 * N))
    wide = __builtin_convertvector(part<Raw<T, N>>(packed), Raw<i32, N>);
  else if constexpr (is_same<T, u8>) TF_AVX("vpmovzxbd %1, %0" : "=v"(wide) : TF_SOURCE(packed));
  else if constexpr (is_same<T, i8>) TF_AVX("vpmovsxbd %1, %0" : "=v"(wide) : TF_SOURCE(packed));
  else if constexpr (is_same<T, u16>) TF_AVX("vpmovzxwd %1, %0" : "=v"(wide) : TF_SOURCE(packed));
  else TF_AVX("vpmovsxwd %1, %0" : "=v"(wide) : TF_SOURCE(packed));
  return wide;
}

// AVX2 moves bytes only within 16-byte halves: pack each half, then bring the two together.
template <int Size, int Offset> struct PackHalves {
  static constexpr int source(int byte) {
    return byte / 16 * 16 + byte / Size % 4 * 4 + Offset + byte % Size;
  }
};
template <int Size> struct JoinHalves {
  static constexpr int source(int lane) { return lane / Size % 2 * 4 + lane % Size; }
};

// Keeps Size bytes of each lane, from byte Offset on.
template <int Size, int Offset, int N> TF_INLINE Packed<Size * N> narrow(Raw<u32, N> wide) {
  Packed<Size * N> packed;
  if constexpr (N == 16 && fills_avx_register(4 * N)) {
    if constexpr (Size == 1) TF_AVX("vpmovdb %1, %0" : "=v"(packed) : "v"(wide >> 8 * Offset));
    else TF_AVX("vpmovdw %1, %0" : "=v"(packed) : "v"(wide >> 8 * Offset));
  } else if constexpr (fills_avx_register(4 * N)) {
    const auto bytes = Raw<u8, 4 * N>(wide);
    wide = Raw<u32, N>(shuffle<PackHalves<Size, Offset>>(bytes, bytes, Counting<4 * N>{}));
    if constexpr (N == 8) wide = shuffle<JoinHalves<Size>>(wide, wide, Counting<N>{});
    packed = part<Packed<Size * N>>(wide);
  } else {
    const auto words = __builtin_convertvector(wide >> 8 * Offset, Raw<u16, N>);
    if constexpr (Size == 2) packed = load_packed<2 * N>(&words);
    else {
      const auto bytes = __builtin_convertvector(words, Raw<u8, N>);
      packed = load_packed<N>(&bytes);
    }
  }
  return packed;
}

template <int N> TF_INLINE Vec<f32, N> from_f16(Packed<2 * N> packed) {
  using F = Raw<f32, N>;
  using I = Raw<i32, N>;
  F x;
  if constexpr (fills_avx_register(4 * N)) TF_AVX("vcvtph2ps %1, %0" : "=v"(x) : TF_SOURCE(packed));
  else if constexpr (is_neon && N == 4) TF_NEON("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(packed));
  else {
    const I bits = widen<i16, N>(packed), size = bits & 0x7fff;
    const I subnormal = I(__builtin_convertvector(size, F) * 0x1p-24f);
    const I normal = ((size << 13) + ((127 - 15) << 23)) | ((size >= 0x7c00) & 0x7f800000);
    x = F((size < 0x400 ? subnormal : normal) | (bits & ~0x7fffffff));
  }
  return {x};
}

template <int N> TF_INLINE Packed<2 * N> to_f16(Vec<f32, N> x) {
  using F = Raw<f32, N>;
  using U = Raw<u32, N>;
  Packed<2 * N> packed;
  if constexpr (fills_avx_register(4 * N))
    TF_AVX("vcvtps2ph $0, %1, %0" : "=v"(packed) : "v"(x.raw));
  else if constexpr (is_neon && N == 4) TF_NEON("fcvtn %0.4h, %1.4s" : "=w"(packed) : "w"(x.raw));
  else {
    // Adding a number whose last place is that of the result leaves the rounded significand there.
    const F size = at_most(abs(x).raw, 0x1p16f - F{});
    const U addend = U(at_least(size, 0x1p-14f - F{}) * 0x1p13f) & 0x7f800000;
    const U bits = U(size + F(addend)) - addend + (addend >> 13) - (126 << 10);
    packed = narrow<2, 0, N>((size != size ? 0x7e00 - U{} : bits) | (U(x.raw) >> 16 & 0x8000));
  }
  return packed;
}

// For a value that is no NaN, or a NaN whose low 16 bits are zero.
template <int N> TF_INLINE Vec<f32, N> round_clean_bf16(Vec<f32, N> x) {
  using U = Raw<u32, N>;
  using Words = Raw<i16, 2 * N>;
  const U bits = U(x.raw);
  if constexpr (TF_AVX_BYTES == 64 && fills_avx_register(4 * N)) {
    U sum = bits + 0x7fff;
    u16 odd;
    TF_AVX("vptestmd %2, %1, %0" : "=k"(odd) : "v"(bits), TF_SOURCE(0x10000 - U{}));
    TF_AVX("vpaddd %2, %1, %0%{%3%}" : "+v"(sum) : "v"(bits), TF_SOURCE(0x8000 - U{}), "Yk"(odd));
    return {Raw<f32, N>(sum & 0xffff0000)};
  } else {
    // Round half up. Only a low word of 0x8000, a tie, compares below; it clears the last bit too.
    const U tie = U(Words(bits) < Words(0x80008001 - U{}));
    return {Raw<f32, N>((bits + 0x8000) & (0xffff0000 - tie))};
  }
}
template <class S, int N> TF_INLINE Vec<f32, N> round_to(Vec<f32, N> x) {
  if constexpr (is_same<S, f16>) return from_f16<N>(to_f16(x));
  else return where(ne(x, x), splat<N>(__builtin_nanf("")), round_clean_bf16(x));
}
template <int N = 4> TF_INLINE f32 round_clean_bf16(f32 x) {
  return round_clean_bf16(splat<N>(x))[0];
}
template <class S> TF_INLINE f32 round_to(f32 x) { return round_to<S>(splat<4>(x))[0]; }

template <class S, bool Saturates = false, int N>
TF_INLINE Vec<f32, N> round_float8(Vec<f32, N> x) {
  return {nearest_float8<S, Saturates, Raw<u32, N>>(x.raw)};
}
template <class S, int N> TF_INLINE Vec<f32, N> from_float8(Packed<N> packed) {
  if constexpr (is_same<S, e8m0>)
    return {from_e8m0<Raw<f32, N>>(Raw<u32, N>(widen<u8, N>(packed)))};
  else {
    constexpr int n = N < 8 ? 8 : N;
    Raw<i16, n> codes;
    if constexpr (fills_avx_register(2 * n))
      TF_AVX("vpmovsxbw %1, %0" : "=v"(codes) : TF_SOURCE(packed));
    else codes = __builtin_convertvector(part<Raw<i8, n>>(packed), Raw<i16, n>);
    return {from_f16<N>(Packed<2 * N>(half_bits<S>(codes))).raw * S::half_scale};
  }
}

template <class S, int N> TF_INLINE Vec<Value<S>, N> unpack(Packed<sizeof(S) * N> packed) {
  if constexpr (are_bytes(N) && is_same<S, bool>) return cast<bool>(unpack<u8, N>(packed));
  else if constexpr (are_bytes(N)) return {Raw<S, N>(packed)};
  else if constexpr (is_same<S, f16>) return from_f16<N>(packed);
  else if constexpr (is_float8<S>) return from_float8<S, N>(packed);
  else if constexpr (is_same<S, bf16>) return {Raw<f32, N>(widen<u16, N>(packed) << 16)};
  else if constexpr (is_same<S, bool>) return {widen<u8, N>(packed) > 0};
  else if constexpr (sizeof(S) < 4) return {widen<S, N>(packed)};
  else return {part<Raw<S, N>>(packed)};
}
template <class S, int N> TF_INLINE Packed<sizeof(S) * N> pack(Vec<Value<S>, N> v) {
  using U = Raw<u32, N>;
  if constexpr (are_bytes(N)) return Packed<N>(is_same<S, bool> ? v.raw & 1 : v.raw);
  else if constexpr (is_same<S, f16>) return to_f16(v);
  else if constexpr (is_float8<S>) return narrow<1, 0, N>(float8_code<S, U>(v.raw));
  else if constexpr (is_same<S, bf16>) return narrow<2, 2, N>(U(v.raw));
  else if constexpr (is_same<S, bool>) return narrow<1, 0, N>(U(v.raw & 1));
  else if constexpr (sizeof(S) < 4) return narrow<sizeof(S), 0, N>(U(v.raw));
  else return load_packed<sizeof v>(&v.raw);
}

template <int N, class S> TF_INLINE Vec<Value<S>, N> load(const S* p) {
#if TF_AVX_BYTES && !defined(__clang__)
  if constexpr (is_same<S, bf16> && N == 8) {
    // The load itself fills both halves of the register, so one shuffle does the rest.
    constexpr Raw<u64, 4> high_words{0x0302808001008080, 0x0706808005048080,
                                     0x0b0a808009088080, 0x0f0e80800d0c8080};
    const auto twice = __builtin_ia32_vbroadcastsi256(load_raw<Raw<i64, 2>>(p));
    return {Raw<f32, 8>(__builtin_ia32_pshufb256(Raw<char, 32>(twice), Raw<char, 32>(high_words)))};
  }
#endif
  return unpack<S, N>(load_packed<sizeof(S) * N>(p));
}
template <int N, class S> TF_INLINE Vec<Value<S>, N> load(const S* p, i64 count) {
  if (count >= N) return load<N>(p);
  return unpack<S, N>(load_first<sizeof(S), N>(p, count));
}
// Lane i is p[i * Stride]. Load number k starts at k * (N - 1), so that none passes the last
// element. Where it can, each element waits in the lane that it was loaded to, for one permutation.
template <int N, int Stride, int Step> struct Striding {
  static constexpr int load_of(int i) { return i == N - 1 ? Stride - 1 : i * Stride / (N - 1); }
  static constexpr int lane_of(int i) { return i * Stride - load_of(i) * (N - 1); }
  static constexpr int waits_in(int i) {
    for (int other = 1; other < N; ++other)
      if (lane_of(other) == 0) return i;
    return lane_of(i);
  }
  static constexpr int source(int lane) {
    if (Step == Stride) return waits_in(lane);
    for (int i = 0; i < N; ++i)
      if (waits_in(i) == lane && load_of(i) == Step) return N + lane_of(i);
    return lane;
  }
};
template <int N, int Stride, int Step = 0, class S, class V = Vec<Value<S>, N>>
TF_INLINE V load_strided(const S* p, V found = V()) {
  using Order = Striding<N, Stride, Step>;
  if constexpr (Step == Stride) return {shuffle<Order>(found.raw, found.raw, Counting<N>{})};
  else {
    const auto next = load<N>(p + Step * (N - 1)).raw;
    found.raw = shuffle<Order>(Step ? found.raw : next, next, Counting<N>{});
    return load_strided<N, Stride, Step + 1>(p, found);
  }
}
template <class S, int N> TF_INLINE void store(S* p, Vec<Value<S>, N> v) {
  const auto packed = pack<S>(v);
  __builtin_memcpy(p, &packed, sizeof(S) * N);
}
template <class S, int N> TF_INLINE void store(S* p, Vec<Value<S>, N> v, i64 count) {
  if (count >= N) store(p, v);
  else store_first(p, pack<S>(v), sizeof(S) * count);
}

// Float32 lanes that the bfloat16 convert instruction rounds as it packs them for a store.
template <int N> struct Unrounded { Vec<f32, N> wide; };
template <int N> TF_INLINE Unrounded<N> unrounded(Vec<f32, N> wide) { return {wide}; }
// The instruction takes subnormals for zero, so a vector that has one goes the long way.
template <int N> TF_INLINE u16 subnormal_lanes(Unrounded<N> v) {
  u16 lanes;
  TF_AVX("vfpclassps $32, %1, %0" : "=k"(lanes) : "v"(v.wide.raw));
  return lanes;
}
template <int N> TF_INLINE void store(bf16* p, Unrounded<N> v, i64 count = N) {
  if constexpr (TF_AVX_BYTES == 64 && N == 16)
    if (__builtin_expect(!subnormal_lanes(v), true)) {
      Packed<2 * N> packed;
      TF_AVX("vcvtneps2bf16 %1, %0" : "=v"(packed) : "v"(v.wide.raw));
      if (count >= N) __builtin_memcpy(p, &packed, sizeof packed);
      else store_first(p, packed, 2 * count);
      return;
    }
  store(p, round_to<bf16>(v.wide), count);
}

// A word holds two bfloat16, the earlier in its low half.
template <int N> TF_INLINE Vec<f32, N> low_half(Vec<i32, N> word) {
  return {Raw<f32, N>(word.raw << 16)};
}
template <int N> TF_INLINE Vec<f32, N> high_half(Vec<i32, N> word) {
  return {Raw<f32, N>(word.raw & ~0xffff)};
}
template <int N> TF_INLINE Vec<i32, N> pair(Vec<f32, N> low, Vec<f32, N> high) {
  return {Raw<i32, N>(Raw<u32, N>(low.raw) >> 16 | Raw<u32, N>(high.raw))};
}
TF_INLINE i32 pair(f32 low, f32 high) { return part<u32>(low) >> 16 | part<u32>(high); }
template <class M> TF_INLINE bool are_both_empty(M a, M b) {
#if TF_AVX_BYTES == 64  // GCC would test them in general registers.
  return __builtin_ia32_kortestzhi(a, b);
#endif
  return !(a | b);
}
template <int N> struct Zipped {
  static constexpr int source(int half) { return half % 2 * N + half / 2; }
};
template <int N> TF_INLINE Vec<i32, N> pair(Unrounded<N> low, Unrounded<N> high) {
  if constexpr (TF_AVX_BYTES == 64 && N == 16)
    if (__builtin_expect(are_both_empty(subnormal_lanes(low), subnormal_lanes(high)), true)) {
      Raw<u16, 2 * N> both;
      TF_AVX("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(low.wide.raw), "v"(high.wide.raw));
      return {Raw<i32, N>(shuffle<Zipped<N>>(both, both, Counting<2 * N>{}))};
    }
  return pair(round_to<bf16>(low.wide), round_to<bf16>(high.wide));
}

template <class S> TF_INLINE Value<S> read(const S* p) {
  if constexpr (is_same<S, f16>) return from_f16<4>(load_packed<2>(p))[0];
  else if constexpr (is_float8<S>) return from_float8<S, 4>(load_packed<1>(p))[0];
  else if constexpr (is_same<S, bf16>) return part<f32>(u32(load_raw<u16>(p)) << 16);
  else if constexpr (is_same<S, bool>) return load_raw<u8>(p) != 0;
  else return load_raw<S>(p);
}
template <class S> TF_INLINE void write(S* p, Value<S> value) {
  S stored;
  if constexpr (is_same<S, f16>) stored = part<S>(to_f16(splat<4>(value)));
  else if constexpr (is_same<S, bf16>) stored = {u16(part<u32>(value) >> 16)};
  else if constexpr (is_float8<S>) stored = {u8(float8_code<S, u32>(value))};
  else stored = value;
  __builtin_memcpy(p, &stored, sizeof stored);
}

template <int N, class S, class F>
TF_INLINE Vec<Value<S>, N> gather(const S* p, i64 count, F offset) {
  if constexpr (is_same<S, Value<S>>)
    return per_lane<S, N>([&](int lane) { return lane < count ? read(p + offset(lane)) : S(); });
  else {  // Collect the bits, to convert all lanes at once.
    using T = typename Element<sizeof(S)>::type;
    const auto bits = Raw<u32, N>(gather<N>((const T*)p, count, offset).raw);
    if constexpr (is_same<S, bf16>) return {Raw<f32, N>(bits << 16)};
    else return unpack<S, N>(narrow<sizeof(S), 0, N>(bits));
  }
}
// For offsets that rise by at most one from lane to lane, as clamped or wrapped ones do.
template <int N, bool Wraps = true, class S, class F>
TF_INLINE Vec<Value<S>, N> gather_run(const S* p, i64 count, F offset) {
  const i64 first = offset(0), rise = offset(N - 1) - first;
  if (count >= N && rise == N - 1) return load<N>(p + first);
  if (!Wraps && rise == 0) return splat<N>(read(p + first));
  return gather<N>(p, count, offset);
}
// Lane i is p[-i].
template <int N, class S> TF_INLINE Vec<Value<S>, N> load_backwards(const S* p, i64 count) {
  if (count >= N) return reversed(load<N>(p - (N - 1)));
  S last[N] = {};
  for (i64 lane = 0; lane < count; ++lane) __builtin_memcpy(last + lane, p - lane, sizeof(S));
  return load<N>(last);
}

// For `at` >= 0, lane i is (at + i) % By, or else (at % By + i) / By.
template <int N, int By, bool Residue, int... I>
TF_INLINE Vec<i32, N> divided_lanes(i64 at, Indices<I...>) {
  static constexpr i32 table[] = {(Residue ? I % By : I / By)...};
  return load<N>(table + u64(at) % By);
}
template <int N, int By> TF_INLINE Vec<i32, N> residue_lanes(i64 at) {
  return divided_lanes<N, By, true>(at, Counting<By + N>{});
}
// Lane i is p[(at + i) % By], where By <= N.
template <int N, int By, class S> TF_INLINE Vec<Value<S>, N> load_cycled(const S* p, i64 at) {
  return permuted(load<N>(p, By), residue_lanes<N, By>(at));
}
// Lane i is p[(at + i) / By].
template <int N, int By, class S>
TF_INLINE Vec<Value<S>, N> load_repeated(const S* p, i64 at, i64 count) {
  const auto sources = divided_lanes<N, By, false>(at, Counting<By + N>{});
  const S* first = p + u64(at) / By;
  if (count < N) return permuted(load<N>(first, (u64(at) % By + count - 1) / By + 1), sources);
  // A whole vector holds this many elements, or one more. A constant count loads faster.
  constexpr int sure = (N - 1) / By + 1;
  const auto most = sure == 1 ? splat<N>(read(first)) : permuted(load<N>(first, sure), sources);
  return where(lt(sources, splat<N>(sure)), most, splat<N>(read(p + u64(at + N - 1) / By)));
}

template <class S, int N, class F>
TF_INLINE void scatter(S* p, Vec<Value<S>, N> v, i64 count, F offset) {
  S elements[N];
  store(elements, v);
#pragma GCC unroll 16
  for (int lane = 0; lane < N; ++lane)
    if (lane < count) __builtin_memcpy(p + offset(lane), elements + lane, sizeof(S));
}

TF_INLINE void load_afresh() { asm volatile("" ::: "memory"); }

// A hint, so the address may lie outside any tensor.
template <class S> TF_INLINE void prefetch(const S* p, i64 offset) {
  __builtin_prefetch((const void*)(u64(p) + offset * sizeof(S)), 0, 2);
}

}  // namespace tf
