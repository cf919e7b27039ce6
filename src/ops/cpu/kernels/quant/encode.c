// Rotating and rounding, for weights and inputs alike. LANES groups go through at once, one in each lane, so
// that nothing is ever summed or compared across lanes.

#include "ops/cpu/kernels/quant/format.h"
#include "ops/cpu/kernels/quant/quant.h"

enum {
    GROUP_SPAN = QUANT_GROUP / LANES // the vectors that a group fills as it lies in a row
};

INLINE void butterflies(vf *values, int count) {
    UNROLLED for (int half = 1; half < count; half *= 2) {
        UNROLLED for (int pair = 0; pair < count / 2; pair++) {
            int i = pair / half * 2 * half + pair % half;
            vf a = values[i], b = values[i + half];
            values[i] = a + b;
            values[i + half] = a - b;
        }
    }
}

// Turns the groups that start `stride` vectors apart into lanes, and multiplies them by the Hadamard matrix.
// That makes each sqrt(QUANT_GROUP) times longer.
static void rotate(vf *restrict to, const vf *restrict from, int64_t stride) {
    for (int part = 0; part < GROUP_SPAN; part++) {
        vf square[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            square[lane] = from[lane * stride + part];
        }
        vi_transpose((vi *)square);
        butterflies(square, LANES);
        UNROLLED for (int i = 0; i < LANES; i++) {
            to[part * LANES + i] = square[i];
        }
    }
    for (int i = 0; i < LANES; i++) {
        vf column[GROUP_SPAN];
        UNROLLED for (int part = 0; part < GROUP_SPAN; part++) {
            column[part] = to[part * LANES + i];
        }
        butterflies(column, GROUP_SPAN);
        UNROLLED for (int part = 0; part < GROUP_SPAN; part++) {
            to[part * LANES + i] = column[part];
        }
    }
}

void cpu_quant_rotate_back(vf groups[LANES][GROUP_SPAN]) {
    vf rotated[QUANT_GROUP];
    rotate(rotated, groups[0], GROUP_SPAN);
    for (int part = 0; part < GROUP_SPAN; part++)
        transpose_square((vi *)&groups[0][part], GROUP_SPAN, (const vi *)rotated + part * LANES, 1);
}

// The least scale at which no value is past `limit`. With short sums, neither half is then longer than
// `length`, and if `bounds_pairs`, no two neighbours add up to more than the limit.
INLINE vf measure_group(const vf *values, float limit, float length, bool bounds_pairs) {
    vf largest[2] = {vf_splat(1e-30f), vf_splat(1e-30f)}, squares[2] = {};
    UNROLLED for (int i = 0; i < QUANT_GROUP; i += 2) {
        int half = i / 2 % 2;
        vf a = values[i], b = values[i + 1], size = vf_max(vf_abs(a), vf_abs(b));
        if (QUAD_SUMS_ARE_SHORT && bounds_pairs)
            size = vf_max(size, vf_abs(a + b));
        largest[half] = vf_max(largest[half], size);
        squares[half] += vf_fma(a, a, b * b);
    }
    vf scale = vf_max(largest[0], largest[1]) * (1 / limit);
    if (QUAD_SUMS_ARE_SHORT) // the tiny addend covers squares that underflowed
        scale = vf_max(scale, vf_sqrt(vf_max(squares[0], squares[1]) + 1e-34f) * (1 / length));
    return scale + values[0] * 0; // a maximum can drop a NaN, but the rotation has put it in every value
}

// The number of the level of q4 that is nearest to x. The cubic is within 0.05 of a half at each midpoint.
INLINE vi nearest_level(vf x) {
    x = vf_min(vf_max(x, vf_splat(-48)), vf_splat(43));
    vf series = vf_fma(x, vf_splat(-2.027749e-5f), vf_splat(-1.713109e-5f));
    return vf_round(vf_fma(vf_fma(series, x, vf_splat(0.2052638f)), x, vf_splat(7.8111f)));
}

// Puts the largest value on the first level, whatever its sign, and then fits the scale by least squares.
INLINE vf fit_levels(const vf *values) {
    vf most[2] = {vf_splat(1e-30f), vf_splat(1e-30f)}, least[2] = {}, products[2] = {}, squares[2] = {};
    UNROLLED for (int i = 0; i < QUANT_GROUP; i += 2) {
        most[i / 2 % 2] = vf_max(most[i / 2 % 2], vf_max(values[i], values[i + 1]));
        least[i / 2 % 2] = vf_min(least[i / 2 % 2], vf_min(values[i], values[i + 1]));
    }
    vf top = vf_max(most[0], most[1]), bottom = vf_min(least[0], least[1]);
    vf factor = -48 / vf_select(top > -bottom, top, bottom);
    for (int i = 0; i < QUANT_GROUP; i += 2) {
        UNROLLED for (int j = 0; j < 2; j++) {
            vi byte = vi_look_up((vi)q4_levels(), nearest_level(values[i + j] * factor));
            vf level = __builtin_convertvector((vi)((vu)byte << 24), vf);
            products[j] = vf_fma(level, values[i + j], products[j]);
            squares[j] = vf_fma(level, level, squares[j]);
        }
    }
    return (products[0] + products[1]) / (squares[0] + squares[1]) * 0x1p24f;
}

// Four values times `factor`, as a word of codes.
INLINE vi round_step(enum quant quant, const vf *values, vf factor, int offset) {
    // A negative value borrows from the next byte. Adding 128 to each first keeps them apart.
    vu step = (vu){} + 0x80808080;
    UNROLLED for (int i = 0; i < 4; i++) {
        vf value = values[i] * factor;
        step += (vu)(quant == QUANT_Q4 ? nearest_level(value) : vf_round(value)) << 8 * i;
    }
    return (vi)((vub)step + (uint8_t)(offset - 128));
}

INLINE void pack_as(enum quant quant, vi *block, int side, const vf *values, int64_t groups) {
    vf rotated[SEGMENT_GROUPS][QUANT_GROUP], scales[SEGMENT_GROUPS];
    struct peak peak = {};
    for (int64_t group = 0; group < groups; group++) {
        rotate(rotated[group], values + group * GROUP_SPAN, SEGMENT_INPUTS / LANES);
        scales[group] = quant == QUANT_Q4 ? fit_levels(rotated[group])
                                          : measure_group(rotated[group], quant == QUANT_Q6 ? 31 : BYTE_LIMIT,
                                                          WEIGHT_LENGTH, false);
        peak_add(&peak, scales[group], scales[group]);
    }
    // Shares are rounded up where the scale is a bound.
    vf base = vf_max(peak.largest, vf_splat(1e-32f)) * (1 / (BYTE_LIMIT - 0.1f)), inverse = 1 / base;
    block[side] = (vi)(base + peak.poison);
    vi *codes = block + quant_head_vectors(groups) + side;
    vu shares = {};
    for (int64_t group = 0; group < groups; group++, codes += 2 * quant_bits(quant)) {
        vi share = vf_round(scales[group] * inverse + (quant == QUANT_Q4 ? 0 : 0.501f));
        shares = (group % 4 ? shares : (vu){}) | ((vu)share & 255) << (int)(group % 4 * 8);
        block[2 + group / 4 * 2 + side] = (vi)shares;
        vf factor = inverse / __builtin_convertvector(share - (share == 0), vf);
        vi steps[QUANT_STEPS];
        for (int step = 0; step < QUANT_STEPS; step++)
            steps[step] = round_step(quant, rotated[group] + 4 * step, factor, code_offset(quant));
        codes_pack(codes, quant, steps);
    }
}

void cpu_quant_pack(vi *block, int side, enum quant quant, const vf (*values)[SEGMENT_INPUTS / LANES],
                    int64_t inputs) {
    WITH_QUANT(pack_as, quant, block, side, values[0], inputs / QUANT_GROUP);
}

void cpu_quant_encode(word *to, enum quant quant, vf *values, int64_t inputs) {
    struct quant_row *row = (struct quant_row *)to;
    int64_t batches = ceil_div(inputs, LANES * QUANT_GROUP);
    memset(values + inputs / LANES, 0, (batches * LANES * QUANT_GROUP - inputs) * sizeof(float));
    vf rotated[SEGMENT_GROUPS / LANES][QUANT_GROUP], *scales = (vf *)row->scales;
    struct peak peak = {};
    for (int64_t i = 0; i < batches; i++) {
        rotate(rotated[i], values + i * QUANT_GROUP, GROUP_SPAN);
        scales[i] = measure_group(rotated[i], BYTE_LIMIT, INPUT_LENGTH, true);
        peak_add(&peak, scales[i], scales[i]);
    }
    for (int64_t i = 0; i < batches; i++) {
        if (inputs_share_scale(quant))
            scales[i] = vf_splat(vf_largest(peak.largest) + vf_sum(peak.poison));
        vf factor = 1 / scales[i];
        vi surplus = {};
        for (int step = 0; step < QUANT_STEPS; step++) {
            vi words = ((vi *)row->steps[step])[i] = round_step(QUANT_Q8, rotated[i] + 4 * step, factor, 0);
            surplus = quad_sum_add(surplus, (vi)((vub){} + QUAD_OFFSET), words);
        }
        ((vi *)row->starts)[i] = QUAD_SUMS_ARE_SHORT ? (vi)(-(vus)surplus) : -surplus;
    }
}
