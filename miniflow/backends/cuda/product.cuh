
// The matrix product, for a team that has its thread block to itself. product.py chooses the sizes.

#define ROLLED _Pragma("unroll 1")

// A slice of one operand on its way to shared memory: SIZE rows of `a`, or columns of `b`, by DEPTH.
// Neighbouring threads read neighbouring elements. Where those run `DEEP`, along the depth, a warp takes
// 4 runs of 8; the 16 bytes that pad each staged row then put its 32 elements in different banks.
template <class T, int TEAM, int SIZE, int DEPTH, bool DEEP> struct Slice {
    static constexpr int PITCH = SIZE + 16 / sizeof(T), COUNT = (SIZE * DEPTH + TEAM - 1) / TEAM;
    T held[COUNT];

    // The coordinates of element `e`. Sizes are powers of two, so those of `lane + n * TEAM` add up.
    static INLINE int along(unsigned e) { return DEEP ? e / 8 % SIZE : e % SIZE; }
    static INLINE int deep(unsigned e) { return DEEP ? e / (8 * SIZE) * 8 + e % 8 : e / SIZE; }
    static INLINE i64 offset(i64 i, i64 k, i64 stride) { return DEEP ? i * stride + k : k * stride + i; }

    // From (i, k) on, where `size` by `depth` elements are left. Zeros stand in for the others.
    INLINE void fetch(int lane, const T* matrix, i64 stride, i64 i, i64 k, int size, int depth) {
        const T* own = matrix + offset(i + along(lane), k + deep(lane), stride);
        size -= along(lane), depth -= deep(lane);
#pragma unroll
        for (int n = 0; n < COUNT; ++n) {
            const int di = along(n * TEAM), dk = deep(n * TEAM);
            held[n] = di < size && dk < depth ? own[offset(di, dk, stride)] : 0;
        }
    }

    INLINE void put(int lane, T* staged) {
        if (lane >= SIZE * DEPTH) return;
        T* own = staged + deep(lane) * PITCH + along(lane);
#pragma unroll
        for (int n = 0; n < COUNT; ++n) own[deep(n * TEAM) * PITCH + along(n * TEAM)] = held[n];
    }
};

// `out = a @ b`, or `out += a @ b`, in tiles of ROWS by COLUMNS. Each thread keeps TALL by V elements of a
// tile in registers. It fetches the next slices of the operands while it multiplies those in `stage`.
template <class T, int ROWS, int COLUMNS, int DEPTH, int TALL, int V, bool SINGLE, bool A_TRANSPOSED, bool B_TRANSPOSED>
INLINE void dot(
    int lane, T* stage, const T* a, i64 a_index, i64 a_stride, const T* b, i64 b_index, i64 b_stride,
    T* out, i64 out_index, i64 out_stride, i64 rows, i64 columns, i64 depth, bool adds
) {
    constexpr int DOWN = ROWS / TALL, ACROSS = COLUMNS / V, TEAM = DOWN * ACROSS;
    // A warp covers a patch of the tile, 8 threads wide if it can be, so that its threads share their reads.
    constexpr int PATCH = DOWN < 4 ? 32 / DOWN : ACROSS < 8 ? ACROSS : 8;
    // Hides the lane from the compiler, which would else keep every product's addresses in registers throughout.
    asm volatile("" : "+r"(lane));
    const int y = lane / PATCH % DOWN * TALL, x = (lane / (PATCH * DOWN) * PATCH + lane % PATCH) * V;
    Slice<T, TEAM, ROWS, DEPTH, !A_TRANSPOSED> next_a;
    Slice<T, TEAM, COLUMNS, DEPTH, B_TRANSPOSED> next_b;
    T *const staged_a = stage, *const staged_b = stage + DEPTH * next_a.PITCH;
    ROLLED for (i64 top = 0; top < (SINGLE ? 1 : rows); top += ROWS) {
        ROLLED for (i64 left = 0; left < (SINGLE ? 1 : columns); left += COLUMNS) {
            const int height = least<i64>(rows - top, ROWS), width = least<i64>(columns - left, COLUMNS);
            const bool inside = y < height && x < width;
            Pack<T, V> totals[TALL] = {};
            int staged = 0;
            ROLLED for (i64 first = 0;; first += DEPTH) {
                const int coming = least<i64>(depth - first, DEPTH);
                if (coming > 0) {
                    next_a.fetch(lane, a + a_index, a_stride, top, first, height, coming);
                    next_b.fetch(lane, b + b_index, b_stride, left, first, width, coming);
                }
                ROLLED for (int four = 0; inside && four < staged; four += 4) {
#pragma unroll
                    for (int k = four; k < four + 4; ++k) {
                        const Pack<T, TALL> p = *(const Pack<T, TALL>*)(staged_a + k * next_a.PITCH + y);
                        const Pack<T, V> q = *(const Pack<T, V>*)(staged_b + k * next_b.PITCH + x);
#pragma unroll
                        for (int e = 0; e < TALL * V; ++e) totals[e / V].at[e % V] += p.at[e / V] * q.at[e % V];
                    }
                }
                if (coming <= 0) break;
                __syncthreads();
                next_a.put(lane, staged_a), next_b.put(lane, staged_b);
                staged = coming;
                __syncthreads();
            }
            const int lo = 0, hi = least(width - x, V);
#pragma unroll
            for (int i = 0; i < TALL; ++i) {
                if (!inside || y + i >= height) continue;
                const i64 index = out_index + (top + y + i) * out_stride + left + x;
                if (adds) {
                    T before[V];
                    load(before, out, index, lo, hi);
                    EACH totals[i].at[k] += before[k];
                }
                store(out, index, totals[i], lo, hi);
            }
        }
    }
}
