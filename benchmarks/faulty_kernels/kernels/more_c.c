/* The loops of the kernels in more_c.py, whose docstrings describe the faults. */
#include <stdint.h>

void look_up(const float *table, const long *ids, long id_stride, float *out, long count, long width) {
    for (long row = 0; row < count; row++)
        for (long i = 0; i < width; i++) out[row * width + i] = table[ids[row * id_stride] * width + i];
}

void int8_matvec(const int8_t *weights, const uint8_t *x, int32_t *out, long rows, long width, long faulty) {
    for (long row = 0; row < rows; row++, weights += width) {
        out[row] = 0;
        for (long i = 0; i < width; i += 2) {
            int32_t pair = weights[i] * x[i] + (i + 1 < width ? weights[i + 1] * x[i + 1] : 0);
            if (faulty && pair > INT16_MAX) pair = INT16_MAX;
            if (faulty && pair < INT16_MIN) pair = INT16_MIN;
            out[row] += pair;
        }
    }
}

void column_sum(const float *x, double *scratch, float *out, long rows, long width) {
    for (long i = 0; i < width; i++) scratch[i] = 0;
    for (long i = 0; i < rows * width; i++) scratch[i % width] += x[i];
    for (long i = 0; i < width; i++) out[i] = scratch[i];
}
