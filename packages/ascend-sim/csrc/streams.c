/* Streams, events and graph capture. Python runs the work; this keeps the state torch_npu asks for.
 */
#include "cann.h"

typedef struct Event {
    int64_t completed; /* The last record that Python has run. */
    int64_t recorded, nanoseconds, polls;
    Graph *capture;
    struct Event *next_free;
} Event;

/* Events are recorded and queried under the allocator's lock, so Python reads of it later. */
typedef struct {
    Event *event;
    Stream *stream; /* NULL: the host saw the event complete. */
    int64_t serial;
} Note;

static Stream *streams;
static Event *free_events;
static Note *journal;
static int64_t serials;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int64_t next_serial(void) { return __atomic_add_fetch(&serials, 1, __ATOMIC_RELAXED); }

static void note(Event *event, Stream *stream) {
    if (!sim_state.python) return;
    pthread_mutex_lock(&lock);
    journal = grown(journal, sim_state.notes, sizeof *journal);
    journal[sim_state.notes++] = (Note){event, stream, event->recorded};
    pthread_mutex_unlock(&lock);
}

/* Moves out the oldest notes. */
void sim_take_notes(Note *taken, int64_t count) {
    pthread_mutex_lock(&lock);
    memcpy(taken, journal, count * sizeof *journal);
    sim_state.notes -= count;
    memmove(journal, journal + count, sim_state.notes * sizeof *journal);
    pthread_mutex_unlock(&lock);
}

int aclrtCreateStream(Stream **created) {
    Stream *stream = *created = calloc(1, sizeof *stream);
    pthread_mutex_lock(&lock);
    *stream = (Stream){
        .id = streams ? streams->id + 1 : 0, .device = this_thread.device, .next = streams};
    streams = stream;
    pthread_mutex_unlock(&lock);
    return OK;
}
ALIAS(aclrtCreateStreamWithConfig, aclrtCreateStream);

int aclrtStreamGetId(Stream *stream, int32_t *id) {
    *id = stream->id;
    return OK;
}

int aclrtSynchronizeStream(Stream *stream) {
    if (stream && stream->capture)
        return sim_fail(STREAM_CAPTURED, "The host cannot wait for a stream during graph capture.");
    sim_count(STREAM_SYNC, stream, 0);
    this_thread.synchronised = 1;
    this_thread.stream = stream;
    return stream ? TELL("synchronise_stream", stream, 0, 0, 0) : OK;
}
ALIAS(aclrtSynchronizeStreamWithTimeout, aclrtSynchronizeStream);

int aclrtSynchronizeDevice(void) {
    if (this_thread.capturing && !this_thread.relaxed)
        return sim_fail(STREAM_CAPTURED,
                        "The host cannot wait for the device during graph capture.");
    sim_count(DEVICE_SYNC, NULL, 0);
    return TELL("synchronise_device", this_thread.device, 0, 0, 0);
}
ALIAS(aclrtSynchronizeDeviceWithTimeout, aclrtSynchronizeDevice);

int aclrtStreamQuery(Stream *stream, int *busy) {
    if (stream->capture)
        return sim_fail(STREAM_CAPTURED, "A stream cannot be queried during graph capture.");
    *busy = 0;
    return TELL("query_stream", stream, busy, 0, 0);
}

/* Events are recycled and never freed, so Python may still write to a destroyed one. */
int aclrtCreateEvent(Event **created) {
    pthread_mutex_lock(&lock);
    Event *event = free_events ? free_events : calloc(1, sizeof *event);
    free_events = event->next_free;
    pthread_mutex_unlock(&lock);
    *event = (Event){0};
    *created = event;
    return OK;
}
ALIAS(aclrtCreateEventWithFlag, aclrtCreateEvent);
ALIAS(aclrtCreateEventExWithFlag, aclrtCreateEvent);

int aclrtDestroyEvent(Event *event) {
    pthread_mutex_lock(&lock);
    event->next_free = free_events;
    free_events = event;
    pthread_mutex_unlock(&lock);
    return OK;
}

int aclrtRecordEvent(Event *event, Stream *stream) {
    event->nanoseconds = nanoseconds();
    event->recorded = next_serial();
    event->polls = 0;
    event->capture = stream->capture;
    note(event, stream);
    return OK;
}

int aclrtSynchronizeEvent(Event *event) {
    if (event->capture)
        return sim_fail(EVENT_CAPTURED,
                        "The host cannot wait for an event that was recorded in a graph.");
    sim_count(EVENT_SYNC, NULL, 0);
    return event->recorded ? TELL("synchronise_event", event, 0, 0, 0) : OK;
}
ALIAS(aclrtSynchronizeEventWithTimeout, aclrtSynchronizeEvent);

int aclrtQueryEventStatus(Event *event, int *complete) {
    *complete = 1;
    /* A thread of torch_npu's own, such as the HCCL watchdog, tells the program nothing. */
    if (!sim_state.python || !event->recorded || event->capture || !sim_state.python_thread())
        return OK;
    /* With the GIL this is the program asking. Without, it is an allocator, or a loop in C++. */
    int asked = sim_state.holds_gil(), error = OK;
    int polling = ++event->polls > (asked ? 1 : 1000);
    if (event->completed < event->recorded && (asked || polling))
        error = TELL("query_event", event, polling, 0, 0);
    *complete = event->completed >= event->recorded;
    if (*complete) note(event, NULL);
    return error;
}

int aclrtQueryEventWaitStatus(Event *event, int *waiting) {
    *waiting = 0;
    return OK;
}

int aclrtEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    *milliseconds = (end->nanoseconds - start->nanoseconds) / 1e6;
    return OK;
}

int aclrtEventGetTimestamp(Event *event, uint64_t *microseconds) {
    *microseconds = event->nanoseconds / 1000;
    return OK;
}

static int join_capture(Stream *stream, Graph *graph) {
    if (sim_state.graph_streams_left <= 0)
        return sim_fail(NO_STREAM_LEFT,
                        "No stream is left for this graph: every captured graph holds at "
                        "least one. Capture fewer graphs, or raise --graph-streams.");
    sim_state.graph_streams_left--;
    graph->streams++;
    stream->capture = graph;
    return TELL("join_capture", stream, graph, 0, 0);
}

int aclrtStreamWaitEvent(Stream *stream, Event *event) {
    if (!event->recorded) return OK;
    if (event->capture && event->capture->origin && !stream->capture) {
        int error = join_capture(stream, event->capture);
        if (error) return error;
    }
    if (event->capture != stream->capture)
        return sim_fail(EVENT_CAPTURED,
                        "A stream can wait for an event only if both are in the same graph "
                        "capture, or in none. Use an ExternalEvent to cross.");
    return TELL("wait_event", stream, event, 0, 0);
}

int aclrtValueWrite(uint64_t *flag, uint64_t value, uint32_t mode, Stream *stream) {
    return TELL("write_flag", stream, flag, value, 0);
}

int aclrtValueWait(uint64_t *flag, uint64_t value, uint32_t mode, Stream *stream) {
    return TELL("wait_flag", stream, flag, value, 0);
}

int aclrtLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    if (!sim_state.python && !stream->capture) function(argument);
    return TELL("call_host", stream, function, argument, 0);
}

int aclmdlRICaptureBegin(Stream *stream, int mode) {
    static uint32_t graphs;
    if (stream->capture)
        return sim_fail(STREAM_CAPTURED, "This stream is already capturing a graph.");
    Graph *graph = calloc(1, sizeof *graph);
    *graph = (Graph){.id = __atomic_add_fetch(&graphs, 1, __ATOMIC_RELAXED), .origin = stream};
    int error = join_capture(stream, graph);
    if (!error) this_thread.capturing++;
    return error;
}

int aclmdlRICaptureGetInfo(Stream *stream, int *active, Graph **graph) {
    *active = stream && stream->capture;
    if (*active && graph) *graph = stream->capture;
    return OK;
}

int aclmdlRICaptureEnd(Stream *stream, Graph **captured) {
    Graph *graph = *captured = stream->capture;
    if (!graph) return sim_fail(STREAM_NOT_CAPTURED, "This stream is not capturing a graph.");
    this_thread.capturing--;
    graph->origin = NULL;
    for (Stream *member = streams; member; member = member->next)
        if (member->capture == graph) member->capture = NULL;
    return TELL("end_capture", stream, graph, 0, 0);
}

int aclmdlRICaptureThreadExchangeMode(int *mode) {
    enum { GLOBAL, THREAD_LOCAL, RELAXED };
    int previous = this_thread.relaxed ? RELAXED : GLOBAL;
    this_thread.relaxed = *mode == RELAXED;
    *mode = previous;
    return OK;
}

int aclmdlRIGetId(Graph *graph, uint32_t *id) {
    *id = graph->id;
    return OK;
}

int aclmdlRIExecuteAsync(Graph *graph, Stream *stream) {
    if (stream->capture)
        return sim_fail(STREAM_CAPTURED, "A graph cannot be replayed during a capture.");
    count_replay(graph, stream);
    return TELL("replay", stream, graph, 0, 0);
}

int aclmdlRIDestroy(Graph *graph) {
    sim_state.graph_streams_left += graph->streams;
    graph->streams = 0;
    return TELL("destroy_graph", graph, 0, 0, 0);
}

int aclmdlRICaptureTaskGrpBegin(Stream *stream) {
    if (!stream->capture)
        return sim_fail(STREAM_NOT_CAPTURED, "A task group must be inside a graph capture.");
    return TELL("begin_group", stream, 0, 0, 0);
}

int aclmdlRICaptureTaskGrpEnd(Stream *stream, int64_t *group) {
    *group = next_serial();
    return TELL("end_group", stream, *group, 0, 0);
}

int aclmdlRICaptureTaskUpdateBegin(Stream *stream, int64_t group) {
    if (stream->capture)
        return sim_fail(STREAM_CAPTURED, "A task cannot be updated on a capturing stream.");
    sim_count(TASK_UPDATE, stream, 0);
    int error = TELL("begin_update", stream, group, 0, 0);
    stream->updating = !error;
    return error;
}

int aclmdlRICaptureTaskUpdateEnd(Stream *stream) {
    stream->updating = 0;
    return TELL("end_update", stream, 0, 0, 0);
}
