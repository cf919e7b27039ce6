// Products on warp-wide tensor-core instructions, which every GPU from Ampere on has. The weights are
// the instruction's tall operand, so a few rows waste little. With few rows a product only streams its
// weights, and many thin tiles with long steps keep the memory busy without splitting any sum. A thin
// tile's sum is one chain of dependent instructions, so other warps do its copying.
#include "ops/cuda/kernels/codes.cuh"
#include "ops/cuda/kernels/product.cuh"

template <int ROWS_, int COLUMNS_, int ROW_WARPS, int COLUMN_WARPS_, int COPY_WARPS, int STEP_, int STAGES_,
          int BITS_ = 16>
struct shape {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, COLUMN_WARPS = COLUMN_WARPS_;
    static constexpr int STEP = STEP_, STAGES = STAGES_, BITS = BITS_;
    // With no COPY_WARPS, all warps do both jobs.
    static constexpr int SUMMERS = WARP * ROW_WARPS * COLUMN_WARPS, THREADS = SUMMERS + WARP * COPY_WARPS;
    static constexpr int COPIERS = COPY_WARPS ? WARP * COPY_WARPS : THREADS;
    static constexpr int ROW_TILES = ROWS / ROW_WARPS / 8,
                         COLUMN_TILES = COLUMNS / COLUMN_WARPS / 16; // a warp's
    static constexpr int LINE_BYTES = 2 * STEP + 16; // the padding spreads lines over the banks
    // A stage holds strips of 16 of the matrix's rows, and then the lines of the input.
    static constexpr int STRIP_BYTES =
        BITS == 16 ? 16 * LINE_BYTES : STEP / CODE_INPUTS * CODE_BLOCK_BYTES(BITS);
    static constexpr int IN_AT = COLUMNS / 16 * STRIP_BYTES, STAGE_BYTES = IN_AT + ROWS * LINE_BYTES;
    static constexpr int LINE_THREADS = STEP / 8, PASS_LINES = COPIERS / LINE_THREADS;
    static_assert(STAGES * STAGE_BYTES <= PORTABLE_SHARED_BYTES && COPIERS % LINE_THREADS == 0);
};

// A thread's share of copying up to LINES lines, a step at a time. Lines past the last keep what they
// held, which reaches only sums that nobody reads.
template <class S, int LINES> struct copier {
    static constexpr int PASSES = (LINES + S::PASS_LINES - 1) / S::PASS_LINES;
    const char *from;
    int64_t pass_bytes;
    int to, passes, bytes_left;

    __device__ __forceinline__ copier(int first_byte, const char *lines, int64_t stride, int count,
                                      int inputs) {
        int thread = threadIdx.x % S::COPIERS;
        int line = thread / S::LINE_THREADS, offset = thread % S::LINE_THREADS * 16;
        from = lines + line * stride + offset;
        pass_bytes = S::PASS_LINES * stride;
        to = first_byte + line * S::LINE_BYTES + offset;
        passes = (count - line + S::PASS_LINES - 1) / S::PASS_LINES;
        bytes_left = 2 * inputs - offset;
    }

    __device__ __forceinline__ void copy_next(char *stage) {
        if (passes == PASSES && bytes_left >= 16) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++)
                copy_async(stage + to + pass * S::PASS_LINES * S::LINE_BYTES, from + pass * pass_bytes);
        } else {
#pragma unroll 1
            for (int pass = 0; pass < passes; pass++)
                copy_async(stage + to + pass * S::PASS_LINES * S::LINE_BYTES, from + pass * pass_bytes,
                           max(min(bytes_left, 16), 0));
        }
        from += 2 * S::STEP;
        bytes_left -= 2 * S::STEP;
    }
};

// How the weights reach a stage, and go from a strip there to a lane's operands. These are codes.
template <class S, int BITS = S::BITS> struct weights {
    using C = codes<BITS>;
    static constexpr int PASSES = (S::IN_AT / 16 + S::COPIERS - 1) / S::COPIERS;
    const char *from;
    int strip_bytes, strips, bytes_left;

    __device__ __forceinline__ weights(const char *matrix, const product &p, int columns)
        : from(matrix), strip_bytes(16 * (int)p.weight_stride), strips(columns / 16),
          bytes_left(strip_bytes) {
    }

    // Past the last input the scales are zeros.
    __device__ __forceinline__ void copy_next(char *stage) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            int to = (pass * S::COPIERS + threadIdx.x % S::COPIERS) * 16;
            int strip = to / S::STRIP_BYTES, offset = to % S::STRIP_BYTES;
            if (strip < strips)
                copy_async(stage + to, from + (strip * strip_bytes + offset), offset < bytes_left ? 16 : 0);
        }
        from += S::STRIP_BYTES;
        bytes_left -= S::STRIP_BYTES;
    }

    // Of 32 inputs.
    static __device__ __forceinline__ void load(uint32_t (&to)[2][4], const char *strip, int input) {
        const char *block = strip + input / CODE_INPUTS * C::BLOCK_BYTES;
        int lane = threadIdx.x % WARP;
        uint32_t scales = *(const uint32_t *)(block + C::scale_at(0) + lane / 4 * 4);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint32_t word = *(const uint32_t *)(block + C::words_at(i % 2 * 8, i / 2) + lane * 4);
            to[i / 4][i % 4] = C::decode(word, i / 2, (i % 2 ? scales >> 16 : scales & 0xFFFF) * 0x10001);
        }
    }
};

template <class S> struct weights<S, 16> : copier<S, S::COLUMNS> {
    __device__ __forceinline__ weights(const char *matrix, const product &p, int columns)
        : copier<S, S::COLUMNS>(0, matrix, p.weight_stride, columns, p.inputs) {
    }

    static __device__ __forceinline__ void load(uint32_t (&to)[2][4], const char *strip, int input) {
        int lane = threadIdx.x % WARP;
        strip += lane % 16 * S::LINE_BYTES + lane / 16 * 16 + 2 * input;
        load_matrices(to[0], strip);
        load_matrices(to[1], strip + 32);
    }
};

template <class S>
DEVICE void multiply_step(float (&sums)[S::COLUMN_TILES][S::ROW_TILES][4], const char *strips,
                          const char *in) {
    // The operands of this many times 32 inputs are loaded before any is used.
    constexpr int DEPTH = MIN(S::STEP / 32, S::COLUMN_TILES * S::ROW_TILES <= 2 ? 4 : 2);
#pragma unroll
    for (int first = 0; first < S::STEP; first += 32 * DEPTH) {
        uint32_t a[DEPTH][S::COLUMN_TILES][2][4], b[DEPTH][S::ROW_TILES][4];
#pragma unroll
        for (int k = 0; k < DEPTH; k++) {
#pragma unroll
            for (int j = 0; j < S::ROW_TILES; j++)
                load_matrices(b[k][j], in + 8 * j * S::LINE_BYTES + 2 * (first + 32 * k));
#pragma unroll
            for (int i = 0; i < S::COLUMN_TILES; i++)
                weights<S>::load(a[k][i], strips + i * S::STRIP_BYTES, first + 32 * k);
        }
#pragma unroll
        for (int k = 0; k < 2 * DEPTH; k++)
#pragma unroll
            for (int i = 0; i < S::COLUMN_TILES; i++)
#pragma unroll
                for (int j = 0; j < S::ROW_TILES; j++)
                    mma(sums[i][j], a[k / 2][i][k % 2], b[k / 2][j][k % 2 * 2], b[k / 2][j][k % 2 * 2 + 1]);
    }
}

// Finishing goes through shared memory, so that its code stands once and its writes are whole sectors.
template <class S>
DEVICE void finish_tile(const product &p, const tile &t,
                        const float (&sums)[S::COLUMN_TILES][S::ROW_TILES][4], int row, int column) {
    constexpr int LINE = S::COLUMNS + 4, PAIRS = S::COLUMNS / 2;
    static_assert(S::ROWS * LINE * sizeof(float) <= S::STAGES * S::STAGE_BYTES);
    float *lines = (float *)shared_memory();
    int lane = threadIdx.x % WARP;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < S::COLUMN_TILES && threadIdx.x < S::SUMMERS; i++)
#pragma unroll
        for (int j = 0; j < 4 * S::ROW_TILES; j++)
            lines[(row + j / 4 * 8 + lane % 4 * 2 + j % 2) * LINE + column + 16 * i + j / 2 % 2 * 8 +
                  lane / 4] = sums[i][j / 4][j % 4];
    __syncthreads();
#pragma unroll 1
    for (int pair = threadIdx.x; pair < (t.end_row - t.first_row) * PAIRS; pair += S::THREADS) {
        int line = pair / PAIRS, low = pair % PAIRS + pair % PAIRS / GATE_RUN * GATE_RUN;
        if (t.first_column + low < p.packed_rows)
            finish_pair(p, t.expert, t.first_row + line, t.first_column + low, lines[line * LINE + low],
                        lines[line * LINE + low + GATE_RUN]);
    }
}

template <class S> static __global__ void __launch_bounds__(S::THREADS, 1) multiply(PARAMS(product) p) {
    grid_release();
    if (p.starts)
        grid_wait();
    tile t = find_tile<S::ROWS, S::COLUMNS>(p, blockIdx.x);
    if (t.first_row == t.end_row)
        return grid_wait();
    const char *matrix = p.matrix + t.expert * p.matrix_stride + t.first_column * p.weight_stride;
    int steps = (p.inputs + S::STEP - 1) / S::STEP, columns = min(p.packed_rows - t.first_column, S::COLUMNS);
    weights<S> own(matrix, p, columns);
    copier<S, S::ROWS> in(S::IN_AT, (const char *)p.in + t.first_row * p.in_stride, p.in_stride,
                          t.end_row - t.first_row, p.inputs);
    bool copies = (int)threadIdx.x >= S::THREADS - S::COPIERS;
    auto stage_at = [](int stage) { return shared_memory() + stage * S::STAGE_BYTES; };

    // The weights do not wait for the kernels that make the input.
#pragma unroll 1
    for (int step = 0; copies && step < min(S::STAGES - 1, steps); step++)
        own.copy_next(stage_at(step));
    grid_wait();
#pragma unroll 1
    for (int step = 0; copies && step < S::STAGES - 1; step++) {
        if (step < steps)
            in.copy_next(stage_at(step));
        copy_commit();
    }

    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int column = warp % S::COLUMN_WARPS * S::COLUMN_TILES * 16,
        row = warp / S::COLUMN_WARPS * S::ROW_TILES * 8;
    bool has_sums = threadIdx.x < S::SUMMERS && t.first_row + row < t.end_row;
    int weights_at = column / 16 * S::STRIP_BYTES;
    int in_at = S::IN_AT + (row + lane % 8) * S::LINE_BYTES + lane / 8 * 16;
    float sums[S::COLUMN_TILES][S::ROW_TILES][4] = {};
#pragma unroll 1
    for (int step = 0, stage = 0, drained = S::STAGES - 1; step < steps; step++) {
        copy_wait<S::STAGES - 2>();
        __syncthreads();
        if (copies && step + S::STAGES - 1 < steps) {
            own.copy_next(stage_at(drained));
            in.copy_next(stage_at(drained));
        }
        copy_commit();
        if (has_sums)
            multiply_step<S>(sums, stage_at(stage) + weights_at, stage_at(stage) + in_at);
        drained = stage;
        stage = stage == S::STAGES - 1 ? 0 : stage + 1;
    }
    finish_tile<S>(p, t, sums, row, column);
}

template <class S> static product_tile make_tile(const char *name) {
    return {make_kernel(name, multiply<S>, S::THREADS, S::STAGES * S::STAGE_BYTES), S::ROWS, S::COLUMNS,
            false};
}

const product_tile warp_tiles[WARP_TILES] = {
    make_tile<shape<8, 16, 1, 1, 4, 256, 5>>("warps 8x16"),
    make_tile<shape<8, 32, 1, 2, 4, 256, 4>>("warps 8x32"),
    make_tile<shape<16, 32, 2, 2, 4, 256, 4>>("warps 16x32"),
    make_tile<shape<16, 64, 1, 4, 4, 128, 3>>("warps 16x64"),
    make_tile<shape<32, 32, 2, 2, 4, 128, 5>>("warps 32x32"),
    make_tile<shape<32, 64, 1, 4, 4, 128, 3>>("warps 32x64"),
    make_tile<shape<64, 32, 2, 2, 4, 128, 3>>("warps 64x32"),
    make_tile<shape<64, 64, 2, 2, 0, 64, 4>>("warps 64x64"),
    make_tile<shape<128, 128, 2, 2, 0, 32, 4>>("warps 128x128"),
};

// Decoding is most of a summing warp's work, so no two decode the same strip unless the rows are many.
#define CODE_TILES_OF(bits)                                                                                  \
    {                                                                                                        \
        make_tile<shape<8, 32, 1, 2, 2, 256, 4, bits>>("q" #bits " 8x32"),                                   \
        make_tile<shape<16, 32, 1, 2, 2, 256, 4, bits>>("q" #bits " 16x32"),                                 \
        make_tile<shape<32, 32, 1, 2, 4, 128, 5, bits>>("q" #bits " 32x32"),                                 \
        make_tile<shape<64, 64, 1, 4, 0, 64, 4, bits>>("q" #bits " 64x64"),                                  \
        make_tile<shape<128, 128, 2, 4, 0, 64, 3, bits>>("q" #bits " 128x128"),                              \
    }
const product_tile code_tiles[2][CODE_TILES] = {CODE_TILES_OF(8), CODE_TILES_OF(4)};
