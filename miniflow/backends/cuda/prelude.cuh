// What generated kernels are written in. It includes no headers, so NVRTC needs no toolkit.

typedef long long i64;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)

// Integers wrap around, and never trap.
#define WRAP(a, op, b) ((i64)((u64)(a) op (u64)(b)))
INLINE i64 divisor(i64 a, i64 b) { return b == 0 || (b == -1 && (u64)a == 1ULL << 63) ? 1 : b; }
INLINE i64 quotient(i64 a, i64 b) { return a / divisor(a, b); }
INLINE i64 rest(i64 a, i64 b) { return a % divisor(a, b); }
INLINE i64 magnitude(i64 a) { return a < 0 ? WRAP(0, -, a) : a; }
template <class T> INLINE i64 truncated(T x) {
    const T limit = (T)(1ULL << 63);
    return x != x ? 0 : x >= limit ? (i64)(~0ULL >> 1) : x <= -limit ? (i64)(1ULL << 63) : (i64)x;
}

// Unlike CUDA's own min and max, these keep NaN.
template <class T> INLINE T least(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T most(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T plus(T a, T b) { return a + b; }
template <> INLINE i64 plus(i64 a, i64 b) { return WRAP(a, +, b); }

// A thread takes V consecutive iterations of a `lanes` loop at once. Those from `lo` to `hi` exist.
#define EACH _Pragma("unroll") for (int k = 0; k < V; ++k) if (lo <= k && k < hi)

template <class T, int V> struct alignas(V * sizeof(T) < 16 ? V * sizeof(T) : 16) Pack { T at[V]; };

// Every buffer starts on a 16-byte boundary, so an index alone tells whether an access is aligned.
template <class T, class S, int V> INLINE void load(T (&to)[V], const S* from, i64 index, int lo, int hi) {
    if (hi - lo == V && !(index & (V - 1))) {
        const Pack<S, V> pack = *(const Pack<S, V>*)(from + index);
        EACH to[k] = pack.at[k];
    } else {
        EACH to[k] = from[index + k];
    }
}

template <class S, int V> INLINE void store(S* to, i64 index, const Pack<S, V>& pack, int lo, int hi) {
    if (hi - lo == V && !(index & (V - 1))) {
        *(Pack<S, V>*)(to + index) = pack;
    } else {
        EACH to[index + k] = pack.at[k];
    }
}

// A team is one row of a block: `team` threads, a power of two. One larger than a warp has its block to itself,
// and may split into smaller teams for a parallel loop.
INLINE unsigned team_mask(int team) {
    return team >= 32 ? ~0u : ((1u << team) - 1) << ((threadIdx.y * blockDim.x + threadIdx.x) & 31 & -team);
}

INLINE void barrier(int team) {
    if (team > 32) __syncthreads();
    else if (team > 1) __syncwarp(team_mask(team));
}

__shared__ Pack<i64, 2> warp_results[4];  // a word for each warp of the largest team

// Combines the lanes' values in a fixed order, and gives every lane the same bits.
template <class T, T (*op)(T, T)> INLINE T combined(int team, T value) {
    if (team == 1) return value;
    const int width = team < 32 ? team : 32;
    const unsigned mask = team_mask(team);
#pragma unroll
    for (int distance = 16; distance; distance >>= 1) {
        if (distance < width) value = op(value, __shfl_xor_sync(mask, value, distance, width));
    }
    if (team <= 32) return __shfl_sync(mask, value, 0, width);
    T* results = (T*)warp_results;
    if (!(threadIdx.x & 31)) results[threadIdx.x >> 5] = value;
    __syncthreads();
    value = results[0];
    for (int warp = 1; warp < team >> 5; ++warp) value = op(value, results[warp]);
    __syncthreads();
    return value;
}

INLINE bool anyone(int team, bool truth) {
    return team > 32 ? __syncthreads_or(truth) : combined<int, most<int>>(team, truth);
}

// The first failure of a run stays in the status, and later kernels then do nothing.
INLINE void fail(i64* status, i64 code, i64 first, i64 second) {
    if (!atomicCAS((u64*)status, 0ULL, (u64)code)) {
        status[1] = first;
        status[2] = second;
    }
}
