// Enough of CUDA C++ for g++ to compile generated kernels. machine.cpp runs them.
#pragma once

constexpr unsigned MAX_THREADS = 256;  // of a block

struct Coordinates { unsigned x, y; };

extern "C" {
Coordinates emulated_thread(), emulated_block(), emulated_block_size();
unsigned long long emulated_shuffle(unsigned mask, unsigned long long bits, int lane, bool by_xor, int width);
unsigned long long atomicCAS(unsigned long long* at, unsigned long long expected, unsigned long long value);
void __syncthreads(), __syncwarp(unsigned mask);
int __syncthreads_or(int truth);

#define MATH(name) double name(double) noexcept; float name##f(float) noexcept;
MATH(sqrt) MATH(exp) MATH(expm1) MATH(log) MATH(log1p) MATH(tanh) MATH(erf) MATH(sin) MATH(cos) MATH(floor) MATH(fabs)
double pow(double, double) noexcept;
float powf(float, float) noexcept;
double fmod(double, double) noexcept;
float fmodf(float, float) noexcept;
}

#define threadIdx emulated_thread()
#define blockIdx emulated_block()
#define blockDim emulated_block_size()
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shared"), used))
#define __int_as_float(bits) __builtin_bit_cast(float, bits)

template <class T> inline T shuffled(unsigned mask, T value, int lane, bool by_xor, int width) {
    union { unsigned long long bits; T value; } word = {0};
    word.value = value;
    word.bits = emulated_shuffle(mask, word.bits, lane, by_xor, width);
    return word.value;
}
#define __shfl_sync(mask, value, lane, width) shuffled(mask, value, lane, false, width)
#define __shfl_xor_sync(mask, value, lane, width) shuffled(mask, value, lane, true, width)

// What the machine knows of a kernel. `run` takes pointers to the arguments, as cuLaunchKernel does.
struct Entry {
    void (*run)(void** arguments);
    const unsigned long* sizes;  // of the arguments, up to a 0
    char *shared, *shared_end;
};
extern "C" __attribute__((visibility("hidden"))) char __start_shared[], __stop_shared[];
