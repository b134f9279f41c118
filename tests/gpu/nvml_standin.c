/* A stand-in libnvidia-ml.so.1. It is compiled against NVIDIA's nvml.h, so the compiler checks every
 * signature and structure.
 *
 * Each call reads the file named by NVML_STANDIN_SCENARIO, which nvml_standin.py writes. A line is
 * "<node>.<key>=<value>". Node 0 is the system, GPU i is 100 * (i + 1), and its MIG instance j is that plus
 * j + 1. A node's number is also its handle. "!<code>" as a value is that error; a missing key is
 * NVML_ERROR_NOT_SUPPORTED. "0.slow_<key>" is the seconds that each reading of that key takes, "0.slow" of any.
 * With "0.spins" it takes them on a CPU.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define LINE 16384
#define NODE(device) ((unsigned)(uintptr_t)(device))
#define TRY(call) do { nvmlReturn_t status_ = (call); if (status_ != NVML_SUCCESS) return status_; } while (0)

static pid_t started_in;

static nvmlReturn_t find(unsigned node, const char *key, char *value) {
    const char *path = getenv("NVML_STANDIN_SCENARIO");
    FILE *file = path ? fopen(path, "re") : NULL;
    if (!file) return NVML_ERROR_DRIVER_NOT_LOADED;
    char prefix[64], line[LINE];
    int length = snprintf(prefix, sizeof prefix, "%u.%s=", node, key);
    nvmlReturn_t status = NVML_ERROR_NOT_SUPPORTED;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, prefix, length)) continue;
        line[strcspn(line, "\n")] = 0;
        strcpy(value, line + length);
        status = value[0] == '!' ? (nvmlReturn_t)atoi(value + 1) : NVML_SUCCESS;
        break;
    }
    fclose(file);
    return status;
}

static double setting(unsigned node, const char *key) {
    char value[LINE];
    return find(node, key, value) == NVML_SUCCESS ? atof(value) : 0;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void dawdle(const char *key) {
    char name[48];
    snprintf(name, sizeof name, "slow_%s", key);
    double seconds = setting(0, name) + setting(0, "slow");
    if (seconds && setting(0, "spins")) {
        for (double end = now() + seconds; now() < end;) {}
        return;
    }
    struct timespec left = {seconds, (seconds - (long)seconds) * 1e9};
    while (seconds && nanosleep(&left, &left)) {}
}

/* "history" is "<s>:<mW>:<mJ> ...": each change of power, with what had been drawn by then. */
static double drawn(unsigned node, double time, double *power) {
    char value[LINE] = "", *at = value;
    double since, rate, base, total = 0;
    find(node, "history", value);
    for (int used; sscanf(at, "%lf:%lf:%lf%n", &since, &rate, &base, &used) == 3; at += used) {
        if (since > time && at != value) break;
        total = base + rate * (time - since), *power = rate;
    }
    return total;
}

static nvmlReturn_t get(unsigned node, const char *key, char *value) {
    if (started_in != getpid()) return NVML_ERROR_UNINITIALIZED;
    dawdle(key);
    nvmlReturn_t fault = find(node - node % 100, "fault", value);
    return fault != NVML_ERROR_NOT_SUPPORTED ? fault : find(node, key, value);
}

static nvmlReturn_t wide(unsigned node, const char *key, unsigned long long *out) {
    char value[LINE];
    TRY(get(node, key, value));
    *out = strtoull(value, NULL, 10);
    return NVML_SUCCESS;
}

static nvmlReturn_t number(unsigned node, const char *key, unsigned *out) {
    unsigned long long value;
    TRY(wide(node, key, &value));
    *out = (unsigned)value;
    return NVML_SUCCESS;
}

static nvmlReturn_t text(unsigned node, const char *key, char *out, unsigned size) {
    char value[LINE];
    TRY(get(node, key, value));
    if (strlen(value) >= size) return NVML_ERROR_INSUFFICIENT_SIZE;
    strcpy(out, value);
    return NVML_SUCCESS;
}

static nvmlReturn_t handle(unsigned node, nvmlDevice_t *out, nvmlReturn_t if_absent) {
    char value[LINE];
    nvmlReturn_t status = get(node, "uuid", value);
    if (status == NVML_SUCCESS) *out = (nvmlDevice_t)(uintptr_t)node;
    return status == NVML_ERROR_NOT_SUPPORTED ? if_absent : status;
}

/* The value is "<pid>:<bytes> ...". */
static nvmlReturn_t processes(nvmlDevice_t device, const char *key, unsigned *count, nvmlProcessInfo_t *out) {
    char value[LINE];
    TRY(get(NODE(device), key, value));
    unsigned room = *count, pid;
    unsigned long long bytes;
    int used;
    *count = 0;
    for (char *at = value; sscanf(at, "%u:%llu%n", &pid, &bytes, &used) == 2; at += used, ++*count)
        if (*count < room) out[*count] = (nvmlProcessInfo_t){.pid = pid, .usedGpuMemory = bytes};
    return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    char value[LINE];
    dawdle("init");
    TRY(find(0, "init", value));
    started_in = getpid();
    FILE *log = fopen(value, "ae");
    if (!log) return NVML_ERROR_UNKNOWN;
    fprintf(log, "%d\n", (int)started_in);
    fclose(log);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t result) { return "an error of the stand-in"; }

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned length) {
    return text(0, "driver_version", version, length);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) { return number(0, "cuda_version", (unsigned *)version); }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) { return number(0, "count", count); }

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    return handle(100 * (index + 1), device, NVML_ERROR_INVALID_ARGUMENT);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length) {
    return text(NODE(device), "uuid", uuid, length);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length) {
    return text(NODE(device), "name", name, length);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) {
    return number(NODE(device), "minor", minor);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    return text(NODE(device), "pci_bus_id", pci->busId, sizeof pci->busId);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    unsigned long long reserved = 0;
    TRY(wide(NODE(device), "memory_total", &memory->total));
    TRY(wide(NODE(device), "memory_used", &memory->used));
    wide(NODE(device), "memory_reserved", &reserved);
    memory->used += reserved;
    memory->free = memory->total - memory->used;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *utilization) {
    utilization->memory = 3;
    TRY(number(NODE(device), "utilization", &utilization->gpu));
    /* Like the real figure, it looks back. */
    if (now() < setting(NODE(device), "busy_until") + 1. / 6) utilization->gpu = 100;
    return NVML_SUCCESS;
}

/* The mean over the last "power_window" seconds, if there is one. */
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *power) {
    TRY(number(NODE(device), "power", power));
    double window = setting(NODE(device), "power_window"), time = now(), instant = 0, earlier;
    double total = drawn(NODE(device), time, &instant);
    *power = 0.5 + (window ? (total - drawn(NODE(device), time - window, &earlier)) / window : instant);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned *limit) {
    return number(NODE(device), "power_limit", limit);
}

/* The value is what to add to the mJ drawn. The counter moves every "energy_step" seconds, if that is set. */
nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long *energy) {
    char value[LINE];
    TRY(get(NODE(device), "energy", value));
    double step = setting(NODE(device), "energy_step"), time = now(), power;
    *energy = 0.5 + atof(value) + drawn(NODE(device), step ? (long long)(time / step) * step : time, &power);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t type, unsigned *clock) {
    if (type != NVML_CLOCK_SM && type != NVML_CLOCK_MEM) return NVML_ERROR_NOT_SUPPORTED;
    return number(NODE(device), type == NVML_CLOCK_SM ? "sm_clock" : "memory_clock", clock);
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    TRY(number(NODE(device), "mig_mode", current));
    return number(NODE(device), "mig_mode_pending", pending);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    *count = 7;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t *instance) {
    return handle(NODE(device) + index + 1, instance, NVML_ERROR_NOT_FOUND);
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
    return number(NODE(device), "gpu_instance", id);
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id) {
    return number(NODE(device), "compute_instance", id);
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *celsius) {
    return sensor == NVML_TEMPERATURE_GPU ? number(NODE(device), "temperature", celsius) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *reasons) {
    return wide(NODE(device), "throttle_reasons", reasons);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_v2_t *out) {
    return processes(device, "processes", count, out);
}

/* An older driver lacks these. */
#ifndef OLD_DRIVER

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
    for (nvmlFieldValue_t *field = values; field < values + count; field++) {
        double instant = 0;
        int known = field->fieldId == NVML_FI_DEV_POWER_INSTANT && field->scopeId == NVML_POWER_SCOPE_GPU &&
                    !setting(NODE(device), "no_instant_power");
        field->nvmlReturn = known ? number(NODE(device), "power", &field->value.uiVal) : NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        drawn(NODE(device), now(), &instant);
        /* The header leaves the value undefined after a failure. */
        field->value.uiVal = field->nvmlReturn == NVML_SUCCESS ? 0.5 + instant : 0xDEAD;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    memory->reserved = 0;
    TRY(wide(NODE(device), "memory_total", &memory->total));
    TRY(wide(NODE(device), "memory_used", &memory->used));
    wide(NODE(device), "memory_reserved", &memory->reserved);
    memory->free = memory->total - memory->used - memory->reserved;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperatureV(nvmlDevice_t device, nvmlTemperature_t *temperature) {
    if (temperature->version != nvmlTemperature_v1) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (temperature->sensorType != NVML_TEMPERATURE_GPU) return NVML_ERROR_INVALID_ARGUMENT;
    return number(NODE(device), "temperature", (unsigned *)&temperature->temperature);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *reasons) {
    return wide(NODE(device), "throttle_reasons", reasons);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) {
    return processes(device, "processes", count, out);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) {
    return processes(device, "graphics_processes", count, out);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v3(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out) {
    return processes(device, "mps_processes", count, out);
}

#endif
