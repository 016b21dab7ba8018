// Attention for one query to a path, read straight from the cache.
// Given when compiled: KEY_HEADS; GROUP, the query heads to each; WIDTH, a multiple of LANES.
//
//   queries, outputs  [token, key head, GROUP, WIDTH]
//   stored            [key or value, key head, slot, WIDTH]
//   paths             the slots of all paths, end to end
//   spans             [token, 2]: where in `paths` its own starts, and how many slots it has
//   sinks             [key head, GROUP], or null: the score of one more key, whose value is zero
//   window            how many of a path's last slots are attended to
#include <float.h>

#include "vector.h"

#define VECTORS (WIDTH / LANES)
#define STRETCH 16  // slots, which stay in the processor's cache for the whole group

// A softmax that is taken a stretch at a time: its sums are relative to the highest score so far.
typedef struct {
    vector values[VECTORS];
    float weight, highest;
} Sums;

static inline void prefetch(const number *row) {
    UNROLLED for (int i = 0; i < WIDTH; i += 64 / sizeof(number)) __builtin_prefetch(row + i, 0, 2);
}

// Sums each of the vectors, by halves, which takes far fewer shuffles than summing one at a time.
static inline vector totals(vector parts[LANES]) {
    integers even;
    UNROLLED for (int i = 0; i < LANES; i++) even[i] = 2 * i;
    UNROLLED for (int round = 1; round <= __builtin_ctz(LANES); round++)
        UNROLLED for (int i = 0; i < LANES >> round; i++)
            parts[i] = __builtin_shuffle(parts[2 * i], parts[2 * i + 1], even)
                     + __builtin_shuffle(parts[2 * i], parts[2 * i + 1], even + 1);
    return parts[0];
}

// Turns `scores` into weights, and adds the values at `slots` by them.
static inline void add_stretch(Sums *sums, float scores[STRETCH], const number *values, const int64_t *slots,
                               int count) {
    float highest = sums->highest, weight = 0;
    UNROLLED for (int j = 0; j < STRETCH; j++) highest = scores[j] > highest ? scores[j] : highest;
    UNROLLED for (int j = 0; j < STRETCH; j += LANES)
        VECTOR_AT(scores + j) = exponential(VECTOR_AT(scores + j) - highest);
    vector fading = exponential((vector){0} + (sums->highest - highest));
    vector mixed[VECTORS];
    UNROLLED for (int i = 0; i < VECTORS; i++) mixed[i] = sums->values[i] * fading;
    for (int j = 0; j < count; j++) {
        weight += scores[j];
        UNROLLED for (int i = 0; i < VECTORS; i++)
            mixed[i] += load(values + slots[j] * WIDTH + i * LANES) * scores[j];
    }
    UNROLLED for (int i = 0; i < VECTORS; i++) sums->values[i] = mixed[i];
    sums->weight = sums->weight * fading[0] + weight;
    sums->highest = highest;
}

static void attend_group(const float *queries, const number *keys, const number *values, const float *sinks,
                         float scale, float *outputs, const int64_t *path, int64_t length) {
    Sums sums[GROUP];
    for (int g = 0; g < GROUP; g++) sums[g] = (Sums){.weight = sinks ? 1 : 0, .highest = sinks ? sinks[g] : -FLT_MAX};
    for (int64_t start = 0; start < length; start += STRETCH) {
        vector products[GROUP][STRETCH];
        for (int j = 0; j < STRETCH; j++) {  // a short stretch repeats its last slot
            int64_t slot = path[MIN(start + j, length - 1)], ahead = path[MIN(start + j + STRETCH, length - 1)];
            prefetch(keys + ahead * WIDTH);
            prefetch(values + ahead * WIDTH);
            vector partial[GROUP] = {0};
            UNROLLED for (int i = 0; i < WIDTH; i += LANES) {
                vector key = load(keys + slot * WIDTH + i);
                UNROLLED for (int g = 0; g < GROUP; g++) partial[g] += VECTOR_AT(queries + g * WIDTH + i) * key;
            }
            UNROLLED for (int g = 0; g < GROUP; g++) products[g][j] = partial[g];
        }
        for (int g = 0; g < GROUP; g++) {
            float scores[STRETCH];
            UNROLLED for (int j = 0; j < STRETCH; j += LANES) VECTOR_AT(scores + j) = totals(products[g] + j) * scale;
            add_stretch(sums + g, scores, values, path + start, MIN(STRETCH, length - start));
        }
    }
    for (int g = 0; g < GROUP; g++)
        for (int i = 0; i < VECTORS; i++)
            VECTOR_AT(outputs + g * WIDTH + i * LANES) = sums[g].values[i] / sums[g].weight;
}

void attend(const float *queries, const number *stored, const float *sinks, float *outputs, const int64_t *paths,
            const int64_t *spans, int64_t tokens, int64_t slots, int64_t window, double scale, int64_t threads) {
#pragma omp parallel for collapse(2) schedule(guided) num_threads(threads)
    for (int64_t head = 0; head < KEY_HEADS; head++)
        for (int64_t token = 0; token < tokens; token++) {
            int64_t group = (token * KEY_HEADS + head) * GROUP * WIDTH, length = MIN(spans[2 * token + 1], window);
            const number *keys = stored + head * slots * WIDTH, *values = keys + KEY_HEADS * slots * WIDTH;
            attend_group(queries + group, keys, values, sinks ? sinks + head * GROUP : 0, scale, outputs + group,
                         paths + spans[2 * token] + spans[2 * token + 1] - length, length);
        }
}
