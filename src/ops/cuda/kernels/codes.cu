#include "ops/cuda/kernels/codes.cuh"

#include "ops/cuda/kernels/transfer.cuh"

template <int BITS> DEVICE float nearest_code(float steps) {
    return fminf(fmaxf(rintf(steps), codes<BITS>::LEAST), -codes<BITS>::LEAST - 1);
}

DEVICE float narrowed(float value) {
    return __uint_as_float(pack_pair(0, value));
}

// The largest value goes to the least code, or near it. Each place that is tried gives codes, to which least
// squares fit a scale. The scale whose weights are nearest, after every rounding, is taken.
template <int BITS> DEVICE float choose_scale(const float (&values)[CODE_INPUTS]) {
    float largest = 0, poison = 0;
#pragma unroll
    for (float value : values) {
        largest = fabsf(value) > fabsf(largest) ? value : largest;
        poison += 0 * value; // NaN, unless all are finite
    }
    if (fabsf(largest) < 0x1p-112f) // a scale's inverse could overflow
        return poison;
    float inverse = 1 / largest, least_error = INFINITY, best = 0;
#pragma unroll 1
    for (int place = -3; place <= 3; place++) {
        float reach = codes<BITS>::LEAST + place * (1 / 3.0f), products = 0, squares = 0, error = 0;
#pragma unroll
        for (float value : values) {
            float share = value * inverse, code = nearest_code<BITS>(share * reach);
            products = fmaf(code, share, products);
            squares = fmaf(code, code, squares);
        }
        float scale = narrowed(products / squares * largest), steps = 1 / scale;
#pragma unroll
        for (float value : values) {
            float miss = (narrowed(nearest_code<BITS>(value * steps) * scale) - value) * inverse;
            error = fmaf(miss, miss, error);
        }
        best = error < least_error ? scale : best;
        least_error = fminf(error, least_error);
    }
    return best + poison;
}

template <int BITS>
static __global__ void __launch_bounds__(TRANSFER_THREADS) encode(PARAMS(convert_params) p) {
    using C = codes<BITS>;
    grid_release();
    grid_wait();
    converted<CODE_INPUTS> own(p);
    if (!own.exists)
        return;
    char *block = (char *)p.to + C::block_at(own.row, own.column, p.padded_width);
    int row = (int)(own.row % CODE_ROWS);
    float scale = choose_scale<BITS>(own.values), steps = 1 / scale;
    put((bfloat16 *)(block + C::scale_at(row)), scale);
#pragma unroll
    for (int first = 0; first < 4; first += C::WORD_PAIRS) {
        uint32_t words[4] = {};
#pragma unroll
        for (int i = 8 * first; i < 8 * (first + C::WORD_PAIRS); i++)
            words[i % 8 / 2] |= C::encode((int)nearest_code<BITS>(own.values[i] * steps), i / 8)
                                << i % 2 * 16;
        *(uint4 *)(block + C::words_at(row, first)) = {words[0], words[1], words[2], words[3]};
    }
}

template <int BITS>
static __global__ void __launch_bounds__(TRANSFER_THREADS) expand(PARAMS(expand_params) p) {
    using C = codes<BITS>;
    grid_wait();
    int run = blockIdx.x * TRANSFER_THREADS + threadIdx.x, runs = p.inputs / CONVERT_RUN;
    int row = p.first_row + run / runs, input = run % runs * CONVERT_RUN, pair = input % CODE_INPUTS / 8;
    if (run / runs >= p.rows)
        return;
    if (p.gate_rows)
        row = gated_row(row % p.gate_rows) + row / p.gate_rows * GATE_RUN;
    const char *block = p.matrix + C::block_at(row, input, p.inputs);
    uint4 words = *(const uint4 *)(block + C::words_at(row % CODE_ROWS, pair));
    uint32_t scale = *(const uint16_t *)(block + C::scale_at(row % CODE_ROWS)) * 0x10001u;
    ((uint4 *)p.to)[run] = {C::decode(words.x, pair, scale), C::decode(words.y, pair, scale),
                            C::decode(words.z, pair, scale), C::decode(words.w, pair, scale)};
}

const struct kernel encode_kernels[2] = {make_kernel("encode q8", encode<8>, TRANSFER_THREADS, 0, true),
                                         make_kernel("encode q4", encode<4>, TRANSFER_THREADS, 0, true)};
const struct kernel expand_kernels[2] = {make_kernel("expand q8", expand<8>, TRANSFER_THREADS, 0, true),
                                         make_kernel("expand q4", expand<4>, TRANSFER_THREADS, 0, true)};
