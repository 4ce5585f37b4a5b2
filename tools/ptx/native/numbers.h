// PTX's arithmetic, where it is not C's. The table in formulas.py calls these.
#include <fenv.h>

#define AS_f32(bits) __builtin_bit_cast(f32, u32(bits))
#define AS_f64(bits) __builtin_bit_cast(f64, u64(bits))
#define BITS_f32(value) __builtin_bit_cast(u32, f32(value))
#define BITS_f64(value) __builtin_bit_cast(u64, f64(value))

// Integers.

template <class T> constexpr u32 width = 8 * sizeof(T);
template <class T> constexpr bool is_signed = T(-1) < T(0);
template <class T> constexpr T lowest = is_signed<T> ? T(1ull << (width<T> - 1)) : T(0);
template <class T> constexpr T highest = T(~lowest<T>);

template <class T> T high_product(T a, T b) { return T(__int128(a) * __int128(b) >> width<T>); }

// The sum of the products of the As in `a` and as many of the lowest Bs in `b`.
template <class A, class B> u32 dot(u32 a, u32 b) {
  u32 sum = 0;
  for (u32 k = 0; k < 32 / width<A>; ++k) sum += A(a >> k * width<A>) * B(b >> k * width<B>);
  return sum;
}

// A zero divisor gives an unspecified value and no trap.
template <class T> T quotient(T a, T b) {
  return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? T(-a) : T(a / b);
}

template <class T> T add_carrying(T a, T b, bool carry_in, bool& carry_out) {
  const __int128 sum = __int128(a) + b + carry_in;
  carry_out = sum > highest<T>;
  return T(sum);
}

template <class T> T subtract_borrowing(T a, T b, bool borrow_in, bool& borrow_out) {
  const __int128 difference = __int128(a) - b - borrow_in;
  borrow_out = difference < 0;
  return T(difference);
}

template <class T> T clamp_integer(__int128 a) {
  return a < lowest<T> ? lowest<T> : a > highest<T> ? highest<T> : T(a);
}

// Bits.

template <class T> T shift_left(T a, u32 by) { return by < width<T> ? T(u64(a) << by) : T(0); }
template <class T> T shift_right(T a, u32 by) { return by < width<T> ? a >> by : a < 0 ? -1 : 0; }
inline u64 join(u32 low, u32 high) { return u64(high) << 32 | low; }
inline u64 low_ones(u32 count) { return ~shift_left(~0ull, count); }

template <class T> u32 leading_zeros(T a) {
  return a ? __builtin_clzll(a) - (64 - width<T>) : width<T>;
}

template <class T> T reverse_bits(T a) {
  T reversed = 0;
  for (u32 bit = 0; bit < width<T>; ++bit) reversed = reversed << 1 | (a >> bit & 1);
  return reversed;
}

template <class T> T extract_field(T a, u32 first, u32 count) {
  const u64 field = u64(shift_right(a, first)) & low_ones(count);
  const bool is_negative = is_signed<T> && count && shift_right(a, first + count - 1) & 1;
  return T(is_negative ? field | ~low_ones(count) : field);
}

template <class T> T insert_field(T field, T into, u32 first, u32 count) {
  const T mask = shift_left(T(low_ones(count)), first);
  return (into & ~mask) | (shift_left(field, first) & mask);
}

// Each digit of `selectors` picks a byte. With its top bit set, it spreads that byte's sign.
inline u32 permute_bytes(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int place = 0; place < 4; ++place, selectors >>= 4) {
    const s8 byte = bytes >> 8 * (selectors & 7);
    result |= u32(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * place;
  }
  return result;
}

inline u32 look_up_bits(u32 a, u32 b, u32 c, u32 truth_table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row)
    if (truth_table >> row & 1)
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

// Floats.

template <class T> T plus(T a, T b) { return a + b; }
template <class T> T minus(T a, T b) { return a - b; }
template <class T> T times(T a, T b) { return a * b; }
template <class T> T over(T a, T b) { return a / b; }
template <class T> T root(T a) { return __builtin_sqrt(a); }  // Rounding twice does a root no harm.
template <class T> T fused(T a, T b, T c) {
  if constexpr (sizeof(T) == 4) return __builtin_fmaf(a, b, c);
  else return __builtin_fma(a, b, c);
}
template <class To, class From> To convert(From a) { return To(a); }

// The volatile pointer keeps the compiler from folding the operation, or moving it past a change
// of mode.
template <class R, class... T> R in_mode(int mode, R (*volatile operation)(T...), T... operands) {
  fesetround(mode);
  const R result = operation(operands...);
  fesetround(FE_TONEAREST);
  return result;
}
#define rn(operation, ...) operation(__VA_ARGS__)
#define rz(operation, ...) in_mode(FE_TOWARDZERO, operation, __VA_ARGS__)
#define rm(operation, ...) in_mode(FE_DOWNWARD, operation, __VA_ARGS__)
#define rp(operation, ...) in_mode(FE_UPWARD, operation, __VA_ARGS__)

template <class T> T whole_rn(T a) { return __builtin_rint(a); }
template <class T> T whole_rz(T a) { return __builtin_trunc(a); }
template <class T> T whole_rm(T a) { return __builtin_floor(a); }
template <class T> T whole_rp(T a) { return __builtin_ceil(a); }

inline f32 with_sign(f32 a, f32 sign) { return __builtin_copysignf(a, sign); }
inline f64 with_sign(f64 a, f64 sign) { return __builtin_copysign(a, sign); }

// Single-precision arithmetic gives one NaN, whatever went in. Double precision keeps payloads.
inline f32 canonical(f32 a) { return a != a ? AS_f32(0x7fffffff) : a; }
inline f32 flush(f32 a) { return __builtin_fabsf(a) < 0x1p-126f ? with_sign(0.0f, a) : a; }
template <class T> T saturate(T a) { return a > 1 ? 1 : a > 0 ? a : 0; }

// A number beats a NaN, and -0 is below +0.
template <class T> T least(T a, T b) {
  return a != a || b < a || (a == b && __builtin_signbit(b)) ? b : a;
}
template <class T> T greatest(T a, T b) {
  return a != a || b > a || (a == b && __builtin_signbit(a)) ? b : a;
}

// The reciprocal of a divisor past 2^126 is lost.
inline f32 divide_roughly(f32 a, f32 b) {
  return __builtin_fabsf(b) > 0x1p126f ? a * with_sign(0.0f, b) : a / b;
}

// The rough double-precision instructions read and write only this much, and flush subnormals.
inline f64 upper_word(f64 a) {
  if (a != a) return AS_f64(0x7fffffffull << 32);
  return __builtin_fabs(a) < 0x1p-1022 ? with_sign(0.0, a) : AS_f64(BITS_f64(a) >> 32 << 32);
}

// Conversions.

// Saturates. A NaN gives zero, or the top bit alone if either type has 64 bits.
template <class T, class F> T to_integer(F whole) {
  if (whole != whole) return sizeof(T) == 8 || sizeof(F) == 8 ? T(1ull << (width<T> - 1)) : T(0);
  return whole <= F(lowest<T>) ? lowest<T> : whole >= F(highest<T>) ? highest<T> : T(whole);
}

inline f64 power_of_two(int exponent) { return AS_f64(u64(exponent + 1023) << 52); }

inline f32 widen_bf16(u16 bits) { return AS_f32(u32(bits) << 16); }
__attribute__((noinline)) inline f32 widen_f16(u16 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const f32 size = exponent == 31 ? AS_f32(0x7f800000 | fraction << 13)
                   : exponent     ? (1024 + fraction) * power_of_two(exponent - 25)
                                  : fraction * power_of_two(-24);
  return bits >> 15 ? -size : size;
}

// The bits of a 16-bit float. `whole` rounds a count of units in the last place.
__attribute__((noinline)) inline u16 narrow(f64 a, f64 (*whole)(f64), int fraction_bits) {
  if (a != a) return 0x7fff;
  const u32 sign = __builtin_signbit(a) ? 0x8000 : 0;
  const u32 infinity = 0x7fff >> fraction_bits << fraction_bits;
  if (__builtin_isinf(a)) return sign | infinity;
  const int least_exponent = 2 - (1 << (14 - fraction_bits));
  const int own_exponent = int(BITS_f64(a) >> 52 & 2047) - 1023;
  const int exponent = own_exponent < least_exponent ? least_exponent : own_exponent;
  const u32 units = __builtin_fabs(whole(a / power_of_two(exponent - fraction_bits)));
  const u32 size = (u32(exponent - least_exponent) << fraction_bits) + units;
  const bool rounds_inward = whole(with_sign(0.75, a)) == 0;
  return sign | (size < infinity ? size : infinity - rounds_inward);
}
inline u16 narrow_f16(f64 a, f64 (*whole)(f64)) { return narrow(a, whole, 10); }
inline u16 narrow_bf16(f64 a, f64 (*whole)(f64)) { return narrow(a, whole, 7); }

inline u32 half_of_e4m3(u8 code) {
  const int exponent = code >> 3 & 15, fraction = code & 7;
  if (exponent == 15 && fraction == 7) return 0x7fff;
  const f64 size = exponent ? (8 + fraction) * power_of_two(exponent - 10) : fraction / 512.0;
  return narrow_f16(code >> 7 ? -size : size, whole_rn);
}
