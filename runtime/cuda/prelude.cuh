// The types and helpers that generated kernels use.
#include "intrinsics.cuh"

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#define INFINITE __uint_as_float(0x7f800000)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000)

// A thread's values at neighbouring positions. In memory, it moves in pieces of ALIGNMENT bytes.
template <class T, int LANES, int ALIGNMENT = sizeof(T)> struct alignas(ALIGNMENT) Vector {
  T at[LANES];
};

template <class T> __device__ __forceinline__ T clamp(T x, i64 last) {
  return x < 0 ? 0 : x > (T)last ? (T)last : x;
}
