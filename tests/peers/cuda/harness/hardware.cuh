// Stands in for the backend's hardware.cuh and for what CUDA's compiler declares by itself.
#pragma once

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __forceinline__ inline
#define __shared__ static  // Blocks run one after another.
#define memcpy __builtin_memcpy

struct Coordinates { unsigned x; };

extern "C" {
extern Coordinates threadIdx, blockIdx;
void __syncthreads();
unsigned long long shuffle_bits(unsigned long long bits, unsigned distance);
char* shared_memory();

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(erf) UNARY(erfc) UNARY(sqrt)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(fabs) BINARY(pow) BINARY(fmod) BINARY(copysign)
double fma(double, double, double);
float fmaf(float, float, float);
}

template <class T>
inline T __shfl_xor_sync(unsigned, T value, unsigned distance) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shuffle_bits(bits, distance);
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

template <class T>
inline void atomicAdd(T* place, T value) { *place += value; }

template <class T>
inline T atomicCAS(T* place, T expected, T value) {
  const T old = *place;
  if (old == expected) *place = value;
  return old;
}

inline float f16_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_f16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
