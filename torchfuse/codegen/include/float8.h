// The 8-bit floats, which like the 16-bit ones are f32 values in registers.
// Each formula serves one value or a CPU's raw vector: F holds floats, and U their bits.
namespace tf {

template <int Fraction, int Bias> struct Float8 {
  u8 bits;
  static constexpr int fraction = Fraction, bias = Bias;
  // These have no -0: its code is their only NaN.
  static constexpr bool unsigned_zero = Bias % 2 == 0;
  static constexpr bool has_infinity = Bias == 15;
  static constexpr f32 largest = Fraction == 2 ? 57344 : unsigned_zero ? 240 : 448;
  static constexpr u32 least_normal_bits = (128 - Bias) << 23;
  // A value is this many times the float16 that `half_bits` makes of it.
  static constexpr f32 half_scale = Fraction == 3 ? 1 << (15 - Bias % 16) : 1;
};
using e4m3 = Float8<3, 7>;
using e5m2 = Float8<2, 15>;
using e4m3uz = Float8<3, 8>;
using e5m2uz = Float8<2, 16>;
using e8m0 = Float8<0, 127>;  // A power of two, with no sign and no zero.

template <class S> constexpr bool is_float8 = false;
template <int Fraction, int Bias> constexpr bool is_float8<Float8<Fraction, Bias>> = true;

// From a sign-extended code. The hardware then widens the float16, subnormal or not, at full speed.
template <class S, class I> TF_INLINE I half_bits(I code) {
  I half = code << (10 - S::fraction);
  if constexpr (S::fraction == 3) {
    // Bit 14 is a copy of the sign, and must be set only in a NaN, whose ones carry into it.
    half ^= (S::unsigned_zero ? half : half + 0x80) & 0x4000;
  } else if constexpr (S::unsigned_zero) {  // Halve it, since the top exponent is finite.
    const I size = half & 0x7fff, normal = size - 0x400, subnormal = size >> 1;
    half = (half ^ size) | (normal > subnormal ? normal : subnormal);
  }
  if constexpr (S::unsigned_zero) half = code == -128 ? 0x7e00 - I{} : half;
  return half;
}

// The lowest code is a subnormal f32 and the highest a NaN. Both need the first fraction bit.
template <class F, class U> TF_INLINE F from_e8m0(U code) {
  return bit_cast<F>(code << 23 | (code - 1 < 254 ? U{} : 0x400000 - U{}));
}

// The code of a value that is already rounded.
template <class S, class U, class F> TF_INLINE U float8_code(F x) {
  if constexpr (S::fraction == 0) return bit_cast<U>(x) >> 23 & 0xff;
  else {
    const U bits = bit_cast<U>(x) & 0x7fffffff, sign = bit_cast<U>(x) >> 24 & 0x80;
    const F size = bit_cast<F>(bits), least = bit_cast<F>(S::least_normal_bits - U{});
    const U fields = size < least ? bit_cast<U>(size + least) : bits + (1 << 23);
    const U code = (fields - S::least_normal_bits) >> (23 - S::fraction);
    U special = S::unsigned_zero ? 0x80 - U{} : sign | 0x7f;
    if constexpr (S::has_infinity) special = size == size ? sign | 0x7c : special;
    return size <= S::largest ? code | sign : special;
  }
}

// Ties go to even. Overflow gives the largest value if it Saturates, or else infinity or NaN.
template <class S, bool Saturates, class U, class F> TF_INLINE F nearest_float8(F x) {
  const U bits = bit_cast<U>(x) & 0x7fffffff;
  if constexpr (S::fraction == 0) {
    const U code = (bits + 0x400000 - (bits < 0x800000 ? 1 - U{} : U{})) >> 23;
    return from_e8m0<F>(code < 255 ? code : 255 - U{});
  } else {
    const F limit = S::largest * (Saturates ? 1 : 2) - F{};
    F size = bit_cast<F>(bits);
    size = size > limit ? limit : size;
    // Adding a number whose last place is that of the result does the rounding.
    const U power = bit_cast<U>(size) & 0x7f800000, least = S::least_normal_bits - U{};
    const F addend = bit_cast<F>((power > least ? power : least) + ((23 - S::fraction) << 23));
    size = size + addend - addend;
    U sign = bit_cast<U>(x) ^ bits, special = 0x7fc00000 - U{};
    if constexpr (S::has_infinity) special = x == x ? 0x7f800000 - U{} : special;
    if constexpr (S::unsigned_zero) sign = size == 0 ? U{} : sign;
    else special |= sign;
    return bit_cast<F>(size <= S::largest ? bit_cast<U>(size) | sign : special);
  }
}
template <class S, bool Saturates = false> TF_INLINE f32 round_float8(f32 x) {
  return nearest_float8<S, Saturates, u32>(x);
}

}  // namespace tf
