// Floating-point functions, on the vendors' accurate versions.
namespace tf {

template <class T> TF_INLINE T infinity() { return T(bit_cast<f32>(0x7f800000u)); }
template <class T> TF_INLINE T nan() { return T(bit_cast<f32>(0x7fc00000u)); }

#define TF_UNARY(name, libm)                                \
  TF_INLINE f32 name(f32 x) { return TF_LIBM(libm##f)(x); } \
  TF_INLINE f64 name(f64 x) { return TF_LIBM(libm)(x); }
#define TF_BINARY(name)                                               \
  TF_INLINE f32 name(f32 x, f32 y) { return TF_LIBM(name##f)(x, y); } \
  TF_INLINE f64 name(f64 x, f64 y) { return TF_LIBM(name)(x, y); }

TF_UNARY(abs, fabs) TF_UNARY(sqrt, sqrt)
TF_UNARY(floor, floor) TF_UNARY(ceil, ceil) TF_UNARY(trunc, trunc) TF_UNARY(round, rint)
TF_UNARY(exp, exp) TF_UNARY(exp2, exp2) TF_UNARY(expm1, expm1) TF_UNARY(exp_nonpositive, exp)
TF_UNARY(log, log) TF_UNARY(log2, log2) TF_UNARY(log10, log10) TF_UNARY(log1p, log1p)
TF_UNARY(sin, sin) TF_UNARY(cos, cos) TF_UNARY(tan, tan)
TF_UNARY(asin, asin) TF_UNARY(acos, acos) TF_UNARY(atan, atan)
TF_UNARY(sinh, sinh) TF_UNARY(cosh, cosh) TF_UNARY(tanh, tanh)
TF_UNARY(asinh, asinh) TF_UNARY(acosh, acosh) TF_UNARY(atanh, atanh)
TF_UNARY(erf, erf) TF_UNARY(erfc, erfc) TF_UNARY(lgamma, lgamma)
TF_BINARY(copysign) TF_BINARY(fmod) TF_BINARY(pow)
TF_BINARY(hypot) TF_BINARY(atan2) TF_BINARY(nextafter)

#undef TF_UNARY
#undef TF_BINARY

TF_INLINE f32 fma(f32 x, f32 y, f32 z) { return TF_LIBM(fmaf)(x, y, z); }
TF_INLINE f64 fma(f64 x, f64 y, f64 z) { return TF_LIBM(fma)(x, y, z); }
template <class T> TF_INLINE T multiply_add(T x, T y, T z) { return fma(x, y, z); }
// The exponent is a small whole number.
TF_INLINE f32 ldexp(f32 x, f32 exponent) { return TF_LIBM(ldexpf)(x, int(exponent)); }
TF_INLINE f64 ldexp(f64 x, f64 exponent) { return TF_LIBM(ldexp)(x, int(exponent)); }
TF_INLINE bool signbit(f32 x) { return bit_cast<i32>(x) < 0; }
TF_INLINE bool signbit(f64 x) { return bit_cast<i64>(x) < 0; }

// As in eager. Cast straight to an unsigned type, a negative float would give 0.
template <> TF_INLINE u8 cast<u8, f32>(f32 x) { return u8(i64(x)); }
template <> TF_INLINE u8 cast<u8, f64>(f64 x) { return u8(i64(x)); }

// Within an ulp, for x >= 1. An exact division is ten instructions and a branch.
template <class T> TF_INLINE T reciprocal(T x) { return T(1) / x; }
#ifdef TF_SM80
TF_INLINE f32 reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

template <class T> TF_INLINE T sigmoid(T x) { return reciprocal(T(1) + exp(-x)); }
template <class T> TF_INLINE T normal_cdf(T x) {
  return T(0.5) * (T(1) + erf(x * T(0.70710678118654752440)));
}

// The nearest value of a 16-bit float type, ties to even.
template <class S> TF_INLINE f32 round_to(f32 x);
template <> TF_INLINE f32 round_to<f16>(f32 x) {
  return dialect::half_to_float(dialect::float_to_half(x));
}
template <> TF_INLINE f32 round_to<bf16>(f32 x) {
#ifdef TF_SM80
  u32 pair;  // x lands in the upper half, which is where an f32 wants it
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return bit_cast<f32>(pair);
#else
  const u32 bits = bit_cast<u32>(x);
  return x != x ? nan<f32>() : bit_cast<f32>((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
#endif
}

#ifdef TF_SM80
// One instruction in place of three. They put -0 below +0, as eager's CUDA kernels do.
TF_INLINE f32 maximum(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
TF_INLINE f32 larger(f32 a, f32 b) { return maximum(a, b); }
TF_INLINE f32 minimum(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

}  // namespace tf
