// One matrix product. `packed` is room for BLOCK rows of the inputs.
#include "matmul.h"

void matmul(const float *inputs, const number *weights, float *outputs, word *packed,
            int64_t rows, int64_t columns, int64_t width, int64_t threads) {
#pragma omp parallel num_threads(threads)
    for (int64_t first = 0; first < rows; first += BLOCK) {
        int64_t count = MIN(BLOCK, rows - first);
        pack(inputs + first * width, packed, count, width);
        multiply(packed, weights, outputs + first * columns, count, columns, width);
#pragma omp barrier
    }
}
