// What only a GPU compiles as it stands: wide accesses, and conversions of the two half types.
// NVIDIA's own headers for those would take longer to compile than most kernels.

template <class V> __device__ __forceinline__ V &vector_at(const void *address) {
  return *(V *)address;
}

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

template <class T> __device__ T narrow(float x) { return x; }
__device__ __forceinline__ float widen(float x) { return x; }

__device__ __forceinline__ float widen(f16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

__device__ __forceinline__ float widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }

template <> __device__ __forceinline__ f16 narrow(float x) {
  f16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

template <> __device__ __forceinline__ bf16 narrow(float x) {
#if __CUDA_ARCH__ >= 800
  bf16 y;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
#else
  unsigned bits = __float_as_uint(x);
  return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}
