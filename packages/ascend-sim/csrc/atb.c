/* The ATB library hands out C++ objects. These have the same virtual tables (Itanium ABI). */
#include "cann.h"

typedef void (*Method)(void);
typedef struct {
    const Method *methods;
    Stream *stream;
} Object;

static intptr_t nothing(void) { return OK; }

static int set_stream(Object *context, Stream *stream) {
    context->stream = stream;
    return OK;
}

static Stream *get_stream(Object *context) { return context->stream; }

static int set_up(Object *operation, void *tensors, uint64_t *workspace_size, Object *context) {
    *workspace_size = 0;
    return OK;
}

static int execute(Object *operation, void *tensors, void *workspace, uint64_t size,
                   Object *context) {
    return launch(ATB_KERNEL, context->stream);
}

#define NOTHING (Method) nothing

/* Two destructors, SetExecuteStream, GetExecuteStream, then settings. */
static const Method context_methods[] = {
    NOTHING,
    NOTHING,
    (Method)set_stream,
    (Method)get_stream,
    NOTHING,
    NOTHING,
    NOTHING,
    NOTHING,
    NOTHING,
    NOTHING,
    NOTHING,
    NOTHING,
};

/* Two destructors, GetName, InferShape, GetInputNum, GetOutputNum, Setup, Execute. */
static const Method operation_methods[] = {
    NOTHING, NOTHING, NOTHING, NOTHING, NOTHING, NOTHING, (Method)set_up, (Method)execute,
};

int sim_atb_create_context(Object **context) {
    *context = calloc(1, sizeof **context);
    (*context)->methods = context_methods;
    return OK;
}

int sim_atb_create_operation(void *parameters, Object **operation) {
    static Object shared = {operation_methods, NULL};
    *operation = &shared;
    return OK;
}

int sim_atb_launch(void *workspace, uint64_t size, Object *operation, Object *context) {
    return launch(ATB_KERNEL, context->stream);
}
