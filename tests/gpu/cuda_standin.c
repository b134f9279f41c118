/* A stand-in libcuda.so.1: the few calls that ask which devices a process sees and holds a context on.
 * A test program sets the answers through the standin_ functions, by way of nvml_standin.py. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, OUT_OF_MEMORY = 2, NOT_INITIALIZED, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, UNKNOWN = 999 };
enum { MOST = 16 };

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

/* The calls with which a program works on the GPU. Every such program here is Python, so they go on to cuda_model.py. */
int PyGILState_Ensure(void), PyRun_SimpleStringFlags(const char *, void *);
void PyGILState_Release(int);

static int model(const char *function, unsigned long long argument) {
    char code[128];
    snprintf(code, sizeof code, "__import__('tests.gpu.cuda_model').gpu.cuda_model.%s(%llu)", function, argument);
    int state = PyGILState_Ensure(), failed = PyRun_SimpleStringFlags(code, NULL);
    PyGILState_Release(state);
    return failed ? UNKNOWN : SUCCESS;
}

static int in_context(const char *function, unsigned long long argument) {
    return check(0) ? check(0) : active[0] ? model(function, argument) : INVALID_CONTEXT;
}

int cuInit(unsigned flags) { return started_in == getpid() ? SUCCESS : model("start", 0); }

int cuDevicePrimaryCtxRetain(void **context, int device) { return check(device) ? check(device) : model("allocate", 0); }

int cuCtxSetCurrent(void *context) { return check(0); }

int cuModuleLoadData(void **module, const void *image) { return check(0); }

int cuModuleGetFunction(void **function, void *module, const char *name) { return check(0); }

int cuMemAlloc_v2(unsigned long long *pointer, size_t size) {
    return size >> 40 ? OUT_OF_MEMORY : in_context("allocate", size);
}

/* The kernel's one parameter is its length in nanoseconds. */
int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared, void *stream, void **parameters, void **extra) {
    return in_context("launch", *(unsigned long long *)parameters[0]);
}

int cuCtxSynchronize(void) { return in_context("wait", 0); }
