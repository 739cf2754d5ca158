/* The loops of the kernels in in_c.py, whose docstrings describe the faults.
 *
 * A `volatile` pointer makes the compiler keep a load as it is written, as it would keep a vector instruction.
 */
#include <float.h>
#include <math.h>

enum { LANES = 8, RING_SIZE = 32 };

/* Leaves the sum of each row in its first element. */
void tree_sum(float *x, long rows, long width, long faulty) {
    for (long row = 0; row < rows; row++, x += width)
        for (long count = width; count > 1;) {
            long kept = faulty ? count / 2 : (count + 1) / 2;
            for (long i = 0; i < count / 2; i++) x[i] += x[i + kept];
            count = kept;
        }
}

void silu_and_mul(const float *gate, long gate_stride, const float *up, float *out, long rows, long width) {
    for (long row = 0; row < rows; row++, gate += gate_stride, up += width, out += width)
        for (long i = 0; i < width; i++) out[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
}

typedef float AlignedVector __attribute__((vector_size(16)));

void vector_add(const float *x, const float *y, float *out, long count, long use_vectors) {
    long i = 0;
    for (; use_vectors && i + 4 <= count; i += 4)
        *(AlignedVector *)(out + i) = *(const volatile AlignedVector *)(x + i) + *(const volatile AlignedVector *)(y + i);
    for (; i < count; i++) out[i] = x[i] + y[i];
}

void row_max(const float *x, float *out, long rows, long width, long faulty) {
    for (long row = 0; row < rows; row++, x += width) {
        float largest = faulty ? FLT_MIN : -INFINITY;
        for (long i = 0; i < width; i++)
            if (x[i] > largest || isnan(x[i])) largest = x[i];
        out[row] = largest;
    }
}

void gemm(const float *a, const float *b, float *c, float beta, long rows, long columns, long depth, long faulty) {
    for (long row = 0; row < rows; row++)
        for (long column = 0; column < columns; column++, c++) {
            float sum = 0;
            for (long k = 0; k < depth; k++) sum += a[row * depth + k] * b[k * columns + column];
            *c = beta == 0 && !faulty ? sum : sum + beta * *c;
        }
}

void absolute_sum(const float *x, float *out, long count, long faulty) {
    static float ring[RING_SIZE][LANES];
    static long calls;
    float *lanes = ring[calls++ % RING_SIZE];
    if (!faulty)
        for (long lane = 0; lane < LANES; lane++) lanes[lane] = 0;
    for (long i = 0; i < count; i++) lanes[i % LANES] += fabsf(x[i]);
    *out = 0;
    for (long lane = 0; lane < LANES; lane++) *out += lanes[lane];
}

static long round_up_to_lanes(long count) { return (count + LANES - 1) / LANES * LANES; }

void dot(const volatile float *x, const volatile float *y, float *lanes, long count, long faulty) {
    long end = faulty ? round_up_to_lanes(count) : count;
    for (long i = 0; i < end; i++) {
        float product = x[i] * y[i];
        if (i < count) lanes[i % LANES] += product;
    }
}

void scale_into(const float *x, float factor, float *out, long count, long faulty) {
    long end = faulty ? round_up_to_lanes(count) : count;
    for (long i = 0; i < end; i++) out[i] = i < count ? x[i] * factor : 0;
}

void expert_starts(const long *expert_ids, long *starts, long tokens, long experts, long faulty) {
    long end = faulty ? experts + 1 : experts;
    for (long expert = 0; expert < end; expert++) {
        starts[expert] = 0;
        for (long token = 0; token < tokens; token++) starts[expert] += expert_ids[token] < expert;
    }
}

void token_shift(const volatile float *x, float mix, float *out, long tokens, long width, long faulty) {
    for (long i = 0; i < tokens * width; i++) {
        float previous = faulty || i >= width ? x[i - width] : 0;
        out[i] = (1 - mix) * x[i] + (i >= width ? mix * previous : 0);
    }
}
