/* The one kernel whose answer torch_npu needs on the host: the storage shape after a format cast. */
#include "cann.h"

enum { MAX_RANK = 8, ND = 2, FRACTAL_NZ = 29, FRACTAL_ROWS = 16 };

typedef struct {
    int64_t rank, shape[MAX_RANK + 2];
    int dtype;
} Tensor;

/* torch_npu describes the tensor just before it asks, so remembering the last one is enough. */
Tensor *aclCreateTensor(const int64_t *shape, uint64_t rank, int dtype) {
    static _Thread_local Tensor last;
    last.rank = rank;
    last.dtype = dtype;
    if (rank && rank <= MAX_RANK) memcpy(last.shape, shape, rank * sizeof *shape);
    return &last;
}

static int fractal_columns(int dtype) {
    enum { INT8 = 2, UINT8 = 4, INT4 = 29, HIFLOAT8 = 34, FLOAT8_E8M0 = 37, FLOAT4_E2M1 = 40 };
    if (dtype == INT4 || dtype >= FLOAT4_E2M1) return 64;
    return dtype == INT8 || dtype == UINT8 || (dtype >= HIFLOAT8 && dtype <= FLOAT8_E8M0) ? 32 : 16;
}

int aclnnNpuFormatCastCalculateSizeAndFormat(const Tensor *tensor, int format, int other_dtype,
                                             int64_t **storage, uint64_t *rank, int *chosen) {
    if (tensor->rank > MAX_RANK || (format != ND && (format != FRACTAL_NZ || tensor->rank < 2)))
        return sim_fail(INVALID_ARGUMENT, "Only casts of matrices between ND and FRACTAL_NZ are simulated.");
    int64_t *shape = *storage = malloc(sizeof tensor->shape); /* The caller frees it. */
    memcpy(shape, tensor->shape, sizeof tensor->shape);
    *rank = tensor->rank;
    *chosen = format;
    if (format == FRACTAL_NZ) {
        int64_t *last = shape + *rank - 2, rows = last[0], columns = last[1];
        int width = fractal_columns(tensor->dtype);
        last[0] = (columns + width - 1) / width;
        last[1] = (rows + FRACTAL_ROWS - 1) / FRACTAL_ROWS;
        last[2] = FRACTAL_ROWS;
        last[3] = width;
        *rank += 2;
    }
    return OK;
}
