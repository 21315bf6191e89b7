/* Shared by the stand-in CANN sources. The structures that Python reads are mirrored in shim.py.
 *
 * torch_npu calls CANN while it holds its allocator's lock, and from threads of its own. Calling
 * Python there could deadlock on the GIL, so memory, events and capture state are kept here, and
 * Python hears only of the calls that move data. In timing mode it hears of nothing.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEVICES = 64, SLOTS = 8192 };

/* CANN's own error codes. */
enum {
    OK = 0,
    INVALID_ARGUMENT = 107000,
    INVALID_DEVICE = 107001,
    NO_CONTEXT = 107002,
    STREAM_CAPTURED = 107027,
    EVENT_CAPTURED = 107028,
    STREAM_NOT_CAPTURED = 107029,
    FORBIDDEN_IN_CAPTURE = 107030,
    OUT_OF_MEMORY = 207001,
    NO_STREAM_LEFT = 207008,
    INTERNAL_ERROR = 500000,
};

/* Everything counted has a slot. Kernels take the slots after these. */
enum {
    HOST_TO_HOST,
    HOST_TO_DEVICE,
    DEVICE_TO_HOST,
    DEVICE_TO_DEVICE,
    STREAM_SYNC,
    EVENT_SYNC,
    DEVICE_SYNC,
    REPLAY,
    TASK_UPDATE,
    MEMSET,
    LEGACY_KERNEL,
    ATB_KERNEL,
};

enum { UNKNOWN, DEVICE, PINNED, MAPPED /* Host memory that kernels may address. */ };

typedef struct Stream Stream;

typedef struct {
    uint32_t id;
    int64_t streams;
    Stream *origin;
    struct {
        int64_t slot, calls;
    } *contents;
    size_t kinds;
} Graph;

struct Stream {
    int64_t id, device;
    Graph *capture;
    int64_t updating;
    Stream *next;
};

typedef struct {
    int64_t devices, memory, cube_cores, vector_cores;
    int64_t graph_streams_left;
    int64_t allocations_left; /* Negative: no limit. */
    int64_t unmappings;       /* Lets Python cache what it knows of addresses. */
    int64_t notes;            /* Waiting in the journal. */
    int64_t trace_file;
    char soc[32], cann_version[32], driver_version[32];
    int (*python)(const char *call, uint64_t, uint64_t, uint64_t, uint64_t);
    int (*holds_gil)(void);
    void *(*python_thread)(void);
} State;

typedef struct {
    int64_t inside; /* Python is running torch_npu's kernel, and will do its arithmetic after. */
    int64_t worked, synchronised;
    Stream *stream; /* Of the last launch or copy. */
    int64_t device, capturing, relaxed;
    int64_t replaying; /* These launches stand for the inside of a Graph Engine graph. */
} Thread;

enum { MAX_RANK = 8 };

typedef struct {
    char *storage;
    int64_t offset, dtype, rank, shape[MAX_RANK + 2];
} Tensor;

extern _Thread_local Tensor last_tensors[2]; /* The newest first. */
extern State sim_state;
extern _Thread_local Thread this_thread;

int sim_fail(int code, const char *message);
void sim_count(int slot, Stream *stream, int64_t bytes);
void count_replay(Graph *graph, Stream *stream);
int launch(int slot, Stream *stream);
int64_t nanoseconds(void);
int sim_memory_kind(const char *address);
void *grown(void *array, size_t length, size_t item_size);

#define TELL(call, a, b, c, d)                                                                     \
    (sim_state.python                                                                              \
         ? sim_state.python(call, (uint64_t)(a), (uint64_t)(b), (uint64_t)(c), (uint64_t)(d))      \
         : OK)
#define ALIAS(name, target) __typeof__(target) name __attribute__((alias(#target)))
