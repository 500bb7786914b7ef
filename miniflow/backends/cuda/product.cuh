
// The matrix product, for a team that has its thread block to itself. product.py chooses the sizes.

#define ROLLED _Pragma("unroll 1")

// A slice of one operand on its way to shared memory: SIZE rows of `a`, or columns of `b`, by DEPTH.
// Neighbouring threads read neighbouring elements. Where those run `DEEP`, along the depth, a warp takes
// 4 runs of 8; the 16 bytes that pad each staged row then put its 32 elements in different banks.
template <class T, int TEAM, int SIZE, int DEPTH, bool DEEP> struct Slice {
    static constexpr int PITCH = SIZE + 16 / sizeof(T), COUNT = (SIZE * DEPTH + TEAM - 1) / TEAM;
    T held[COUNT];
    bool needed;  // whether any of this thread's elements will be multiplied

    // The coordinates of element `e`. Sizes are powers of two, so those of `lane + n * TEAM` add up.
    static INLINE int along(unsigned e) { return DEEP ? e / 8 % SIZE : e % SIZE; }
    static INLINE int deep(unsigned e) { return DEEP ? e / (8 * SIZE) * 8 + e % 8 : e / SIZE; }
    static INLINE i64 offset(i64 i, i64 k, i64 stride) { return DEEP ? i * stride + k : k * stride + i; }

    // From (i, k) on, where `size` by `depth` elements are left. Zeros fill the depth up to a multiple of 4.
    INLINE void fetch(int lane, const T* matrix, i64 stride, i64 i, i64 k, int size, int depth) {
        const int down = along(lane), in = deep(lane);
        needed = down < size && in < ((depth + 3) & -4);
        if (!needed) return;
        const T* own = matrix + offset(i + down, k + in, stride);
        size -= down, depth -= in;
#pragma unroll
        for (int n = 0; n < COUNT; ++n) {
            const int di = along(n * TEAM), dk = deep(n * TEAM);
            held[n] = di < size && dk < depth ? own[offset(di, dk, stride)] : 0;
        }
    }

    INLINE void put(int lane, T* staged) {
        if (!needed) return;
        T* own = staged + deep(lane) * PITCH + along(lane);
#pragma unroll
        for (int n = 0; n < COUNT; ++n) own[deep(n * TEAM) * PITCH + along(n * TEAM)] = held[n];
    }
};

// Adds the other parts' totals to the first's, in order. `own` is the thread's place in shared memory.
template <int PARTS, int PART, class T, int V, int TALL>
INLINE void add_parts(Pack<T, V> (&totals)[TALL], Pack<T, V>* own, int part) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < TALL; ++i) own[(part * TALL + i) * PART] = totals[i];
    __syncthreads();
    if (part) return;
#pragma unroll
    for (int i = TALL; i < PARTS * TALL; ++i) {
        const Pack<T, V> other = own[i * PART];
#pragma unroll
        for (int k = 0; k < V; ++k) totals[i % TALL].at[k] += other.at[k];
    }
}

// `out = a @ b`, or `out += a @ b`, in tiles of ROWS by COLUMNS, or in a SINGLE one. Each thread keeps TALL by V
// elements of a tile in registers. It fetches the next slices of the operands while it multiplies those in
// `stage`. Where a tile is small for the team, PARTS of the team share out each slice's depth.
template <
    class T, int ROWS, int COLUMNS, int DEPTH, int TALL, int V, int PARTS,
    bool SINGLE, bool A_TRANSPOSED, bool B_TRANSPOSED
>
INLINE void dot(
    int lane, T* stage, const T* a, i64 a_index, i64 a_stride, const T* b, i64 b_index, i64 b_stride,
    T* out, i64 out_index, i64 out_stride, i64 rows, i64 columns, i64 depth, bool adds
) {
    constexpr int DOWN = ROWS / TALL, ACROSS = COLUMNS / V, PART = DOWN * ACROSS, TEAM = PART * PARTS;
    // A warp covers a patch of the tile, 8 threads wide if it can be, so that its threads share their reads.
    constexpr int WIDEST = DOWN < 4 ? 32 / DOWN : 8, PATCH = ACROSS < WIDEST ? ACROSS : WIDEST;
    // Hides the lane from the compiler, which would else keep every product's addresses in registers throughout.
    asm volatile("" : "+r"(lane));
    const unsigned part = PARTS > 1 ? lane / PART : 0, seat = lane % PART;
    const int y = seat / PATCH % DOWN * TALL, x = (seat / (PATCH * DOWN) * PATCH + seat % PATCH) * V;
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
                ROLLED for (int four = 4 * part; inside && four < staged; four += 4 * PARTS) {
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
            if (PARTS > 1) add_parts<PARTS, PART>(totals, (Pack<T, V>*)stage + seat, part);
            const int lo = 0, hi = least(width - x, V);
#pragma unroll
            for (int i = 0; i < TALL; ++i) {
                if (part || !inside || y + i >= height) continue;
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
