/* Device and pinned memory, and copies. Both are host pages that cost nothing until written. */
#include "cann.h"

#include <sys/mman.h>
#include <unistd.h>

enum { POISON_SIZE = 8 << 20, POISON = 0x7fff /* NaN as fp16, bf16 and, doubled, fp32. */ };

typedef struct {
    char *start;
    size_t size;
    int kind, device; /* The device is -1 unless freeing gives memory back to one. */
} Region;

static Region *regions;
static size_t region_count;
static int64_t used[MAX_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t whole_pages(size_t size) {
    return (size + getpagesize() - 1) & -(size_t)getpagesize();
}

static char *map_zeros(char *at, size_t size, int protection) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    char *start = mmap(at, whole_pages(size), protection, flags, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

static void write_poison(char *start, size_t size) {
    for (size_t i = 0; i < size / 2; i++) ((uint16_t *)start)[i] = POISON;
}

static int poison_file;

static void make_poison_file(void) {
    poison_file = memfd_create("poison", MFD_CLOEXEC);
    if (ftruncate(poison_file, POISON_SIZE)) abort();
    char *bytes = mmap(NULL, POISON_SIZE, PROT_WRITE, MAP_SHARED, poison_file, 0);
    write_poison(bytes, POISON_SIZE);
    munmap(bytes, POISON_SIZE);
}

/* Copy-on-write mappings of one small file, so that gigabytes of poison take no room. */
static void map_poison(char *start, size_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_poison_file);
    for (size_t done = 0; done < size; done += POISON_SIZE) {
        size_t part = size - done < POISON_SIZE ? size - done : POISON_SIZE;
        int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
        if (mmap(start + done, part, PROT_READ | PROT_WRITE, flags, poison_file, 0) == MAP_FAILED)
            abort();
    }
}

/* Fills with poison or zeros. A large range gets fresh pages in place of being written. */
void sim_fill(char *start, size_t size, int poison) {
    char *end = start + size, *first = end, *last = end;
    if (size >= 4 * POISON_SIZE) {
        first = (char *)whole_pages((size_t)start);
        last = (char *)((size_t)end & -(size_t)getpagesize());
        if (poison) map_poison(first, last - first);
        else map_zeros(first, last - first, PROT_READ | PROT_WRITE);
    }
    if (poison) write_poison(start, first - start), write_poison(last, end - last);
    else memset(start, 0, first - start), memset(last, 0, end - last);
}

static void add_region(Region region) {
    pthread_mutex_lock(&lock);
    regions = grown(regions, region_count, sizeof region);
    regions[region_count++] = region;
    pthread_mutex_unlock(&lock);
}

static Region remove_region(char *start, int mapped) {
    Region found = {0};
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < region_count && !found.kind; i++)
        if (regions[i].start == start && (regions[i].kind == MAPPED) == mapped) {
            found = regions[i];
            regions[i] = regions[--region_count];
        }
    sim_state.unmappings++;
    pthread_mutex_unlock(&lock);
    return found;
}

int sim_memory_kind(const char *address) {
    int kind = UNKNOWN;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < region_count; i++)
        if ((size_t)(address - regions[i].start) < regions[i].size && regions[i].kind > kind)
            kind = regions[i].kind;
    pthread_mutex_unlock(&lock);
    return kind;
}

static int charge(int device, size_t size) {
    pthread_mutex_lock(&lock);
    int fits = sim_state.allocations_left && size <= (size_t)(sim_state.memory - used[device]);
    if (fits) used[device] += size;
    if (sim_state.allocations_left > 0) sim_state.allocations_left--;
    pthread_mutex_unlock(&lock);
    return fits ? OK : sim_fail(OUT_OF_MEMORY, "The simulated device is full. Raise --memory.");
}

static void refund(int device, size_t size) {
    pthread_mutex_lock(&lock);
    used[device] -= size;
    pthread_mutex_unlock(&lock);
}

static int place(char **address, char *at, size_t size, int kind, int device) {
    *address = map_zeros(at, size, PROT_READ | PROT_WRITE);
    if (!*address) return sim_fail(OUT_OF_MEMORY, "The host has no address space left.");
    if (sim_state.python) map_poison(*address, size);
    add_region((Region){*address, size, kind, device});
    return OK;
}

int aclrtMalloc(char **address, size_t size, int policy) {
    int device = this_thread.device;
    if (device < 0) return NO_CONTEXT;
    int error = charge(device, size);
    return error ? error : place(address, NULL, size, DEVICE, device);
}
ALIAS(aclrtMallocAlign32, aclrtMalloc);

int aclrtMallocHost(char **address, size_t size) {
    return place(address, NULL, size ? size : 1, PINNED, -1);
}
ALIAS(aclrtMallocHostWithCfg, aclrtMallocHost);

/* The addresses stay reserved, so that a stale pointer can never reach another allocation. */
int aclrtFree(char *address) {
    Region region = remove_region(address, 0);
    if (!region.kind)
        return sim_fail(INVALID_ARGUMENT, "This address is not the start of an allocation.");
    map_zeros(address, region.size, PROT_NONE);
    if (region.device >= 0) refund(region.device, region.size);
    return OK;
}
ALIAS(aclrtFreeHost, aclrtFree);
ALIAS(aclrtUnmapMem, aclrtFree);

int aclrtGetMemInfo(int which, size_t *available, size_t *total) {
    if (this_thread.device < 0) return NO_CONTEXT;
    *total = sim_state.memory;
    *available = sim_state.memory - used[this_thread.device];
    return OK;
}

int aclrtHostRegisterV2(char *address, uint64_t size, uint32_t flags) {
    add_region((Region){address, size, MAPPED, -1});
    return OK;
}

int aclrtHostGetDevicePointer(char *address, char **on_device, uint32_t flags) {
    *on_device = sim_memory_kind(address) == MAPPED ? address : NULL;
    return OK;
}

int aclrtHostRegister(char *address, uint64_t size, int type, char **on_device) {
    *on_device = address;
    return aclrtHostRegisterV2(address, size, 0);
}

int aclrtHostUnregister(char *address) {
    return remove_region(address, 1).kind
               ? OK
               : sim_fail(INVALID_ARGUMENT, "This address is not registered.");
}

typedef struct {
    uint32_t id;
    enum { ON_HOST, ON_DEVICE, UNREGISTERED } type;
} Location;

int aclrtPointerGetAttributes(const char *address, Location *location) {
    int kind = sim_memory_kind(address);
    location->id = kind == DEVICE ? this_thread.device : 0;
    location->type = kind == UNKNOWN ? UNREGISTERED : kind == DEVICE ? ON_DEVICE : ON_HOST;
    return OK;
}

/* Virtual memory: addresses and physical memory are reserved apart, then joined. */

typedef struct {
    int handle_type, allocation_type, attribute;
    Location location;
} Properties;

int aclrtMemGetAllocationGranularity(Properties *properties, int option, size_t *granularity) {
    *granularity = 2 << 20;
    return OK;
}

int aclrtReserveMemAddress(char **address, size_t size, size_t alignment, void *hint,
                           uint64_t flags) {
    size_t granule = 2 << 20;
    char *start = map_zeros(NULL, size + granule, PROT_NONE);
    if (!start) return sim_fail(OUT_OF_MEMORY, "The host has no address space left.");
    *address = (char *)(((size_t)start + granule - 1) & -granule);
    return OK;
}

int aclrtMallocPhysical(Region **handle, size_t size, const Properties *properties,
                        uint64_t flags) {
    int device = properties->location.type == ON_DEVICE ? (int)properties->location.id : -1;
    if (device >= sim_state.devices)
        return sim_fail(INVALID_DEVICE, "There is no such simulated device.");
    int error = device < 0 ? OK : charge(device, size);
    if (error) return error;
    *handle = malloc(sizeof **handle);
    **handle = (Region){NULL, size, device < 0 ? PINNED : DEVICE, device};
    return OK;
}

int aclrtFreePhysical(Region *handle) {
    if (handle->device >= 0) refund(handle->device, handle->size);
    free(handle);
    return OK;
}

int aclrtMapMem(char *address, size_t size, size_t offset, Region *handle, uint64_t flags) {
    if (sim_memory_kind(address) || offset + size > handle->size)
        return sim_fail(INVALID_ARGUMENT,
                        "The address is already mapped, or the physical memory is too small.");
    return place(&address, address, size, handle->kind, -1);
}
