"""The CPU back end: explicit SIMD, compiled by LLVM, on a pool of threads."""
