// Every access to global memory goes through here, so that the emulator can check it.
namespace tf {

// From a storage type to the type it is computed in, and back. `narrow` does not round.
// Each sweep widens afresh: sharing the results would hold a 16-bit row in twice the registers.
template <class S> TF_INLINE S widen(S value) { return value; }
TF_INLINE f32 widen(f16 value) { return dialect::half_to_float(dialect::opaque(value.bits)); }
TF_INLINE f32 widen(bf16 value) { return bit_cast<f32>(u32(dialect::opaque(value.bits)) << 16); }
template <int Fraction, int Bias> TF_INLINE f32 widen(Float8<Fraction, Bias> value) {
  using S = decltype(value);
  if constexpr (Fraction == 0) return from_e8m0<f32>(u32(value.bits));
  else return dialect::half_to_float(u16(half_bits<S>(i32(i8(value.bits))))) * S::half_scale;
}

template <class S> using Widened = decltype(widen(S()));

template <class S> TF_INLINE S narrow(Widened<S> value) {
  if constexpr (is_float8<S>) return {u8(float8_code<S, u32>(value))};
  else return value;
}
template <> TF_INLINE f16 narrow<f16>(f32 value) { return {dialect::float_to_half(value)}; }
template <> TF_INLINE bf16 narrow<bf16>(f32 value) { return {u16(bit_cast<u32>(value) >> 16)}; }

template <class T> TF_INLINE T& in_global(T* address) {
  dialect::check_access(address, sizeof(T), alignof(T));
  return *address;
}

template <class S> TF_INLINE Widened<S> read(const S* from) { return widen(in_global(from)); }
template <class S> TF_INLINE void write(S* to, Widened<S> value) {
  in_global(to) = narrow<S>(value);
}

template <class S> TF_INLINE void prefetch(const S* from, i64 offset) {
  dialect::prefetch(&in_global(from + offset));
}

// N neighbouring elements. The alignment is what lets a copy use the widest accesses.
template <class S, int N> struct alignas(N * sizeof(S) < 16 ? N * sizeof(S) : 16) Pack {
  S lanes[N];
  TF_INLINE S& operator[](int lane) { return lanes[lane]; }
  TF_INLINE const S& operator[](int lane) const { return lanes[lane]; }
};

// bfloat16 lanes go through whole registers: one instruction to widen, half of one to round.
// Bytes stay in their words too, or each would take a register from the moment it is loaded.
template <class S, int N> TF_INLINE Widened<S> widen(const Pack<S, N>& pack, int lane) {
  if constexpr (sizeof(S) == 1 && N % 4 == 0) {
    const u32 word = dialect::opaque(bit_cast<Pack<u32, N / 4>>(pack)[lane / 4]);
    return widen(bit_cast<S>(u8(word >> lane % 4 * 8)));
  } else {
    return widen(pack[lane]);
  }
}
template <int N> TF_INLINE f32 widen(const Pack<bf16, N>& pack, int lane) {
  if constexpr (N == 1) return widen(pack[0]);
  else {
    const u32 pair = dialect::opaque(bit_cast<Pack<u32, N / 2>>(pack)[lane / 2]);
    return bit_cast<f32>(lane % 2 ? pair & 0xffff0000u : pair << 16);
  }
}
#ifdef TF_SM89
// One instruction makes float16 of two lanes.
template <int N> TF_INLINE f32 widen(const Pack<e4m3, N>& pack, int lane) {
  if constexpr (N == 1) return widen(pack[0]);
  else {
    const u16 codes = bit_cast<Pack<u16, N / 2>>(pack)[lane / 2];
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return dialect::half_to_float(u16(pair >> lane % 2 * 16));
  }
}
#endif
template <int N> TF_INLINE Pack<bf16, N> round_to_bf16(const Pack<f32, N>& wide) {
  Pack<u32, N / 2> pairs;
#pragma unroll
  for (int k = 0; k < N / 2; ++k) {
#ifdef TF_SM80
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[k]) : "f"(wide[2 * k + 1]), "f"(wide[2 * k]));
#else
    pairs[k] = bit_cast<u32>(round_to<bf16>(wide[2 * k + 1])) |
               bit_cast<u32>(round_to<bf16>(wide[2 * k])) >> 16;
#endif
  }
  return bit_cast<Pack<bf16, N>>(pairs);
}

template <int N, bool Aligned, class S> TF_INLINE Pack<S, N> load(const S* from) {
  if constexpr (Aligned && sizeof(S) == 1 && N % 4 == 0) {
    return bit_cast<Pack<S, N>>(load<N / 4, true>(reinterpret_cast<const u32*>(from)));
  } else if constexpr (Aligned) {
    return in_global(reinterpret_cast<const Pack<S, N>*>(from));
  } else {
    Pack<S, N> pack;
#pragma unroll
    for (int lane = 0; lane < N; ++lane) pack[lane] = in_global(from + lane);
    return pack;
  }
}

template <bool Aligned, class S, int N> TF_INLINE void store(S* to, const Pack<S, N>& pack) {
  if constexpr (Aligned) {
    in_global(reinterpret_cast<Pack<S, N>*>(to)) = pack;
  } else {
#pragma unroll
    for (int lane = 0; lane < N; ++lane) in_global(to + lane) = pack[lane];
  }
}

TF_INLINE i64 check_index(i64 index, i64 size) {
  if (u64(index) < u64(size)) return index;
  dialect::bad_index();
  return 0;
}

template <class T> TF_INLINE T check_divisor(T divisor) {
  if (divisor == T(0)) dialect::zero_divisor();
  return divisor;
}

}  // namespace tf
