"""The CUDA back end: C++ for teams of threads, compiled by NVRTC and launched through CuPy."""
