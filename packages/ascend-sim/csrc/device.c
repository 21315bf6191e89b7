/* Devices, versions and error messages. */
#include "cann.h"

State sim_state;
_Thread_local Thread this_thread = {.device = -1};
static _Thread_local char last_error[8192];
static char contexts[MAX_DEVICES]; /* Non-zero once in use; the address is the handle. */

Thread *sim_thread(void) { return &this_thread; }

int sim_fail(int code, const char *message) {
    snprintf(last_error, sizeof last_error, "%s", message);
    return code;
}

const char *aclGetRecentErrMsg(void) { return last_error; }
const char *aclrtGetSocName(void) { return sim_state.soc; }

int aclsysGetCANNVersion(int package, char *version) {
    enum { DRIVER_PACKAGE = 7 };
    strcpy(version, package == DRIVER_PACKAGE ? sim_state.driver_version : sim_state.cann_version);
    return OK;
}

int aclsysGetVersionStr(const char *package, char *version) {
    int driver = !strcasecmp(package, "driver");
    strcpy(version, driver ? sim_state.driver_version : sim_state.cann_version);
    return OK;
}

/* Lists the devices that this process may use, in order, and returns how many there are. */
static int visible_devices(int32_t *ids) {
    char *list = getenv("ASCEND_RT_VISIBLE_DEVICES"), *end;
    int count = 0;
    for (; count < sim_state.devices; count++) {
        ids[count] = list ? strtol(list, &end, 10) : count;
        if (list && (end == list || ids[count] < 0 || ids[count] >= sim_state.devices)) break;
        if (list) list = end + (*end == ',');
    }
    return count;
}

int aclrtGetDeviceCount(uint32_t *count) {
    int32_t ids[MAX_DEVICES];
    *count = visible_devices(ids);
    return OK;
}

int aclrtSetDevice(int32_t device) {
    int32_t ids[MAX_DEVICES];
    if (device < 0 || device >= visible_devices(ids))
        return sim_fail(INVALID_DEVICE, "There is no such simulated device. Raise --devices.");
    this_thread.device = device;
    contexts[device] = 1;
    return OK;
}

int aclrtGetDevice(int32_t *device) {
    if (this_thread.device < 0) return NO_CONTEXT;
    *device = this_thread.device;
    return OK;
}

int aclrtGetCurrentContext(char **context) {
    if (this_thread.device < 0) return NO_CONTEXT;
    *context = contexts + this_thread.device;
    return OK;
}

int aclrtSetCurrentContext(char *context) { return aclrtSetDevice(context - contexts); }

int aclrtGetPrimaryCtxState(int32_t device, uint32_t *flags, int32_t *active) {
    *active = device >= 0 && device < sim_state.devices && contexts[device];
    return OK;
}

int aclrtGetLogicDevIdByUserDevId(int32_t device, int32_t *logical) {
    int32_t ids[MAX_DEVICES];
    if (device < 0 || device >= visible_devices(ids)) return INVALID_DEVICE;
    *logical = ids[device];
    return OK;
}

int aclrtDeviceGetUuid(int32_t device, char *uuid) {
    int error = aclrtGetLogicDevIdByUserDevId(device, &device);
    memcpy(uuid, "ascend-sim-npu-", 15);
    uuid[15] = device;
    return error;
}

int aclrtDeviceCanAccessPeer(int32_t *can, int32_t device, int32_t peer) {
    *can = device != peer;
    return OK;
}

int aclGetCannAttribute(int attribute, int32_t *supported) {
    *supported = !strstr(sim_state.soc, "310P"); /* Infinities and NaN, bf16. */
    return OK;
}

int aclGetDeviceCapability(uint32_t device, int which, int64_t *value) {
    enum { CUBE_CORES, VECTOR_CORES };
    *value = which == CUBE_CORES     ? sim_state.cube_cores
             : which == VECTOR_CORES ? sim_state.vector_cores
                                     : 192 << 20; /* The L2 cache. */
    return OK;
}

int aclrtGetDeviceInfo(uint32_t device, int which, int64_t *value) {
    enum { AI_CORES = 101, CUBE_CORES = 102, VECTOR_CORES = 201, MEMORY = 301 };
    if (which == AI_CORES || which == CUBE_CORES) *value = sim_state.cube_cores;
    else if (which == VECTOR_CORES) *value = sim_state.vector_cores;
    else if (which == MEMORY) *value = sim_state.memory;
    else return sim_fail(INVALID_ARGUMENT, "This device attribute is not simulated.");
    return OK;
}

int aclrtGetResInCurrentThread(int vector, uint32_t *cores) {
    *cores = vector ? sim_state.vector_cores : sim_state.cube_cores;
    return OK;
}

int aclrtGetDeviceResLimit(int32_t device, int vector, uint32_t *cores) {
    return aclrtGetResInCurrentThread(vector, cores);
}

int aclrtGetStreamResLimit(Stream *stream, int vector, uint32_t *cores) {
    return aclrtGetResInCurrentThread(vector, cores);
}

uint32_t HcclGetCommConfigCapability(void) { return 12; /* Every field of HcclCommConfig. */ }

/* Asked only for the default of just-in-time operator compilation. */
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }

int aclGetCompileopt(int option, char *value, size_t size) {
    snprintf(value, size, "disable");
    return OK;
}
