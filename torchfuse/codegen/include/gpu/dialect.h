// All that differs between CUDA, HIP and the emulator.
//
//   TF_LIBM(name)     the vendor's accurate math function
//   TF_SM80, 89, 100  defined where the PTX of that architecture is available
//   TF_DYNAMIC_SHARED defined where a static array cannot have all of a block's shared memory
//   shuffle_xor       the value held by lane `own lane ^ mask`; the whole warp must call it
//   half_to_float     IEEE binary16 bits to float, and
//   float_to_half     back, rounded to nearest even
//   opaque            its argument, which the optimiser cannot tell from any other value
//   prefetch          asks for a line to be brought into the second-level cache
//   bad_index         report an index out of range
//   bad_probability   report a probability outside [0, 1]
//   zero_divisor      report an integer division by zero
//   check_access      called before each access to global memory

// It ends the launch bounds of a light kernel. With no least number of blocks, ptxas saves registers
// so that more fit. If it then spills, the kernel is compiled again with a least of 1.
#ifndef TF_LEAST_BLOCKS
#define TF_LEAST_BLOCKS
#endif

#if defined(__HIP__)

#define TF_INLINE __device__ __forceinline__
#define TF_LIBM(name) ::name
#ifdef __AMDGCN_WAVEFRONT_SIZE__
static_assert(__AMDGCN_WAVEFRONT_SIZE__ == TF_WARP, "generated for another wave size");
#endif

namespace tf::dialect {
template <class T> TF_INLINE T shuffle_xor(T value, int mask) {
  return T(__shfl_xor(+value, mask, TF_WARP));
}
TF_INLINE float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
TF_INLINE unsigned short float_to_half(float value) {
  asm("" : "+v"(value));  // or a product and this cast merge into one rounding
  return __builtin_bit_cast(unsigned short, _Float16(value));
}
template <class T> TF_INLINE T opaque(T bits) { return bits; }  // saves no register here
TF_INLINE void prefetch(const void*) {}
TF_INLINE void bad_index() { __builtin_trap(); }
TF_INLINE void bad_probability() { __builtin_trap(); }
TF_INLINE void zero_divisor() {}
TF_INLINE void check_access(const void*, int, int) {}
}  // namespace tf::dialect

#elif defined(__CUDACC__)

#define TF_INLINE __device__ __forceinline__
#define TF_LIBM(name) ::name
#define TF_DYNAMIC_SHARED
#if __CUDA_ARCH__ >= 800
#define TF_SM80
#endif
#if __CUDA_ARCH__ >= 890
#define TF_SM89
#endif
#if __CUDA_ARCH__ >= 1000
#define TF_SM100
#endif
static_assert(TF_WARP == 32, "generated for another warp size");
#ifndef __CUDACC_RTC__  // NVRTC declares it, and nvcc does not.
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);
#endif

namespace tf::dialect {
template <class T> TF_INLINE T shuffle_xor(T value, int mask) {
  return T(__shfl_xor_sync(0xffffffffu, +value, mask));
}
TF_INLINE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
TF_INLINE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
TF_INLINE unsigned short opaque(unsigned short bits) {
  asm volatile("" : "+h"(bits));
  return bits;
}
TF_INLINE unsigned opaque(unsigned bits) {
  asm volatile("" : "+r"(bits));
  return bits;
}
TF_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.L2 [%0];" ::"l"(address));
}
template <class T> TF_INLINE T* opaque(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}
TF_INLINE void bad_index() { __assertfail("index out of bounds", "torchfuse", 0, "kernel", 1); }
TF_INLINE void bad_probability() {
  __assertfail("probability between 0 and 1", "torchfuse", 0, "kernel", 1);
}
TF_INLINE void zero_divisor() {}
TF_INLINE void check_access(const void*, int, int) {}
}  // namespace tf::dialect

#else

#define TF_INLINE inline
#define TF_LIBM(name) __builtin_##name
namespace tf { namespace dialect = ::emulator; }

#endif
