/* Copies and fills. Those made inside a PyTorch operator are only counted: Python redoes them. */
#include "cann.h"

static int direction(void *target, const void *source, int kind) {
    if (kind <= DEVICE_TO_DEVICE) return kind;
    return (sim_memory_kind(target) == DEVICE) + 2 * (sim_memory_kind(source) == DEVICE);
}

static int check_blocking(size_t room, size_t size, const void *on_device) {
    if (this_thread.capturing && !this_thread.relaxed)
        return sim_fail(FORBIDDEN_IN_CAPTURE,
                        "A blocking copy or fill is not allowed during graph capture.");
    if (size > room) return sim_fail(INVALID_ARGUMENT, "The copy is larger than its target.");
    if (size && on_device && !sim_memory_kind(on_device))
        return sim_fail(INVALID_ARGUMENT, "The device memory was freed or unmapped.");
    return OK;
}

int aclrtMemcpy(void *target, size_t room, const void *source, size_t size, int kind) {
    kind = direction(target, source, kind);
    int error = check_blocking(room, size,
                               kind == HOST_TO_HOST     ? NULL
                               : kind == DEVICE_TO_HOST ? source
                                                        : target);
    if (error) return error;
    sim_count(kind, NULL, size);
    this_thread.worked = this_thread.synchronised = 1;
    if (!this_thread.inside || kind == DEVICE_TO_HOST) memmove(target, source, size);
    return OK;
}

int aclrtMemset(void *target, size_t room, int32_t value, size_t size) {
    int error = check_blocking(room, size, target);
    if (!error) memset(target, value, size);
    return error;
}

static void enqueue(int slot, Stream *stream, size_t size) {
    sim_count(slot, stream, size);
    this_thread.worked = 1;
    this_thread.stream = stream;
}

int aclrtMemcpyAsync(void *target, size_t room, const void *source, size_t size, int kind,
                     Stream *stream) {
    if (size > room) return sim_fail(INVALID_ARGUMENT, "The copy is larger than its target.");
    kind = direction(target, source, kind);
    enqueue(kind, stream, size);
    /* In timing mode no bytes move, since that is not the host's work, and results read as zero. */
    if (!sim_state.python && kind == DEVICE_TO_HOST && !(stream && stream->capture))
        memset(target, 0, size);
    return this_thread.inside ? OK : TELL("copy", stream, target, source, size);
}
ALIAS(aclrtMemcpyAsyncWithCondition, aclrtMemcpyAsync);

int aclrtMemsetAsync(void *target, size_t room, int32_t value, size_t size, Stream *stream) {
    enqueue(MEMSET, stream, size);
    return this_thread.inside ? OK : TELL("fill", stream, target, value & 0xff, size);
}

enum { INFER_DIRECTION = 4 };

int aclrtMemcpyBatch(void **targets, size_t *rooms, void **sources, size_t *sizes, size_t count) {
    int error = OK;
    for (size_t i = 0; i < count && !error; i++)
        error = aclrtMemcpy(targets[i], rooms[i], sources[i], sizes[i], INFER_DIRECTION);
    return error;
}

int aclrtMemcpyBatchAsync(void **targets, size_t *rooms, void **sources, size_t *sizes,
                          size_t count, void *attributes, size_t *indices, size_t attribute_count,
                          size_t *failed, Stream *stream) {
    int error = OK;
    for (size_t i = 0; i < count && !error; i++)
        error =
            aclrtMemcpyAsync(targets[i], rooms[i], sources[i], sizes[i], INFER_DIRECTION, stream);
    return error;
}
