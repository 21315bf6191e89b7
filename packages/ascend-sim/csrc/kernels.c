/* Kernel launches, and the counters and trace of everything a program asks of the device. */
#include "cann.h"

#include <inttypes.h>
#include <time.h>
#include <unistd.h>

enum { ON_STREAM, IN_GRAPH, IN_UPDATE, IN_REPLAY, PLACES };
int64_t sim_calls[PLACES][SLOTS], sim_bytes[PLACES][SLOTS];
const char *sim_slot_names[SLOTS];

/* Makes room for one more item, doubling whenever the length is a power of two. */
void *grown(void *array, size_t length, size_t item_size) {
    if (length & (length - 1)) return array;
    array = realloc(array, (length ? 2 * length : 1) * item_size);
    if (!array) abort();
    return array;
}

int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* One appended line for each call, so that a process that is killed loses nothing. */
static void trace(int slot, int place, Stream *stream, Graph *graph, int64_t bytes) {
    dprintf(sim_state.trace_file, "%d %" PRId64 " %d %d %d %d %" PRId64 " %s\n", getpid(),
            nanoseconds(), (int)(stream ? stream->device : this_thread.device),
            stream ? (int)stream->id : -1, place, graph ? (int)graph->id : 0, bytes,
            sim_slot_names[slot]);
}

static void add_to_graph(Graph *graph, int slot) {
    size_t i = 0;
    while (i < graph->kinds && graph->contents[i].slot != slot) i++;
    if (i == graph->kinds) {
        graph->contents = grown(graph->contents, graph->kinds++, sizeof *graph->contents);
        graph->contents[i].slot = slot;
        graph->contents[i].calls = 0;
    }
    graph->contents[i].calls++;
}

void count_replay(Graph *graph, Stream *stream) {
    __atomic_add_fetch(&sim_calls[ON_STREAM][REPLAY], 1, __ATOMIC_RELAXED);
    for (size_t i = 0; i < graph->kinds; i++)
        __atomic_add_fetch(&sim_calls[IN_REPLAY][graph->contents[i].slot], graph->contents[i].calls,
                           __ATOMIC_RELAXED);
    if (sim_state.trace_file) trace(REPLAY, ON_STREAM, stream, graph, 0);
}

void sim_count(int slot, Stream *stream, int64_t bytes) {
    Graph *graph = stream ? stream->capture : NULL;
    int place = graph ? IN_GRAPH : stream && stream->updating ? IN_UPDATE : ON_STREAM;
    if (this_thread.replaying && place == ON_STREAM) place = IN_REPLAY;
    if (graph) add_to_graph(graph, slot);
    __atomic_add_fetch(&sim_calls[place][slot], 1, __ATOMIC_RELAXED);
    if (bytes) __atomic_add_fetch(&sim_bytes[place][slot], bytes, __ATOMIC_RELAXED);
    if (sim_state.trace_file) trace(slot, place, stream, graph, bytes);
}

int launch(int slot, Stream *stream) {
    sim_count(slot, stream, 0);
    this_thread.worked = 1;
    this_thread.stream = stream;
    return this_thread.inside ? OK : TELL("launch_outside_operator", stream, slot, last_tensors, 0);
}

/* Every aclnn kernel has this signature, so a pool of numbered functions can stand in for the
 * kernels of any torch_npu release. The numbers are written in octal, 00000 to 07777. */
#define TIMES_8(F, n) F(n##0) F(n##1) F(n##2) F(n##3) F(n##4) F(n##5) F(n##6) F(n##7)
#define TIMES_64(F, n)                                                                             \
    TIMES_8(F, n##0)                                                                               \
    TIMES_8(F, n##1) TIMES_8(F, n##2) TIMES_8(F, n##3) TIMES_8(F, n##4) TIMES_8(F, n##5)           \
        TIMES_8(F, n##6) TIMES_8(F, n##7)
#define TIMES_512(F, n)                                                                            \
    TIMES_64(F, n##0)                                                                              \
    TIMES_64(F, n##1) TIMES_64(F, n##2) TIMES_64(F, n##3) TIMES_64(F, n##4) TIMES_64(F, n##5)      \
        TIMES_64(F, n##6) TIMES_64(F, n##7)
#define TIMES_4096(F)                                                                              \
    TIMES_512(F, 00)                                                                               \
    TIMES_512(F, 01) TIMES_512(F, 02) TIMES_512(F, 03) TIMES_512(F, 04) TIMES_512(F, 05)           \
        TIMES_512(F, 06) TIMES_512(F, 07)
#define DEFINE(n)                                                                                  \
    static int kernel_##n(void *workspace, uint64_t size, void *executor, Stream *stream) {        \
        return launch(n, stream);                                                                  \
    }
#define ADDRESS(n) kernel_##n,

TIMES_4096(DEFINE)
int (*sim_kernels[])(void *, uint64_t, void *, Stream *) = {TIMES_4096(ADDRESS)};

int aclopCompileAndExecute(const char *type, int inputs, void *input_descriptions,
                           void *input_buffers, int outputs, void *output_descriptions,
                           void *output_buffers, void *attributes, int engine, int flag,
                           const char *path, Stream *stream) {
    return launch(LEGACY_KERNEL, stream);
}
ALIAS(aclopCompileAndExecuteV2, aclopCompileAndExecute);

/* Stands in for every call whose only effect would be inside CANN. */
intptr_t sim_succeed(void) { return OK; }
