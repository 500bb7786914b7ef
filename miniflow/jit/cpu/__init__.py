"""The CPU back end: explicit SIMD, compiled by Numba, on a pool of threads."""
