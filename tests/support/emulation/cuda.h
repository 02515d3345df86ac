// Enough of CUDA C++ to compile generated kernels for the CPU. threads.cpp runs them.
#include <math.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

struct Position { unsigned x; };
extern Position threadIdx, blockIdx;

void __syncthreads();
void *check_alignment(const void *address, int bytes);
void exchange(void *value, int bytes, int lane);

template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
  exchange(&value, sizeof value, threadIdx.x % 32 ^ distance);
  return value;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

// A thread runs undisturbed from one barrier to the next.
template <class T> void atomicAdd(T *place, T value) { *place += value; }
template <class T> void atomicMin(T *place, T value) { *place = value < *place ? value : *place; }
template <class T> void atomicMax(T *place, T value) { *place = value > *place ? value : *place; }
