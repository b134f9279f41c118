/* A stand-in libcuda.so.1: the few calls that ask which devices a process sees and holds a context on.
 * A test program sets the answers through the standin_ functions, by way of nvml_standin.py. */
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, MOST = 16 };

static pid_t started_in;
static int count, active[MOST], current = -1;
static char uuids[MOST][16];

/* Like the real driver, it is unusable in a fork of a process that had started it. */
static int check(int device) {
    return started_in != getpid() ? NOT_INITIALIZED : device < 0 || device >= count ? INVALID_DEVICE : SUCCESS;
}

void standin_start(const char *packed_uuids, int devices) {
    started_in = getpid();
    count = devices < MOST ? devices : MOST;
    memcpy(uuids, packed_uuids, 16 * count);
}

void standin_create_context(int device, int primary) {
    if (primary) active[device] = 1;
    else current = device;
}

int cuDeviceGetCount(int *out) {
    if (started_in != getpid()) return NOT_INITIALIZED;
    *out = count;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return check(ordinal);
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    if (!check(device)) memcpy(uuid, uuids[device], 16);
    return check(device);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    if (!check(device)) *flags = 0, *is_active = active[device];
    return check(device);
}

int cuCtxGetDevice(int *device) {
    *device = current;
    return check(current) ? INVALID_CONTEXT : SUCCESS;
}
