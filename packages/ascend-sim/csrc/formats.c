/* Tensor descriptions, and the one answer that torch_npu needs from them: a format's storage shape.
 */
#include "cann.h"

enum { ND = 2, FRACTAL_NZ = 29, FRACTAL_ROWS = 16 };

_Thread_local Tensor last_tensors[2];

/* torch_npu describes a kernel's tensors just before it calls, so the last few are enough. */
Tensor *aclCreateTensor(const int64_t *shape, uint64_t rank, int dtype, const int64_t *strides,
                        int64_t offset, int format, const int64_t *storage_shape,
                        uint64_t storage_rank, char *storage) {
    last_tensors[1] = last_tensors[0];
    last_tensors[0] = (Tensor){storage, offset, dtype, rank};
    if (rank && rank <= MAX_RANK) memcpy(last_tensors->shape, shape, rank * sizeof *shape);
    return last_tensors;
}

static int fractal_columns(int dtype) {
    enum { INT8 = 2, UINT8 = 4, INT4 = 29, HIFLOAT8 = 34, FLOAT8_E8M0 = 37, FLOAT4_E2M1 = 40 };
    if (dtype == INT4 || dtype >= FLOAT4_E2M1) return 64;
    return dtype == INT8 || dtype == UINT8 || (dtype >= HIFLOAT8 && dtype <= FLOAT8_E8M0) ? 32 : 16;
}

int aclnnNpuFormatCastCalculateSizeAndFormat(const Tensor *tensor, int format, int other_dtype,
                                             int64_t **storage, uint64_t *rank, int *chosen) {
    if (tensor->rank > MAX_RANK || (format != ND && (format != FRACTAL_NZ || tensor->rank < 2)))
        return sim_fail(INVALID_ARGUMENT,
                        "Only casts of matrices between ND and FRACTAL_NZ are simulated.");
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
