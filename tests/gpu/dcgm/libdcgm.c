/* A stand-in for libdcgm. It opens no socket and touches no GPU.
 *
 * It declares no structure: it reaches each member through the offsets that DCGM's real headers gave
 * (layout.h, written from abi.json), so a mistake in the ctypes declarations cannot cancel out here.
 * RELEASE (303, 402, 406) picks the versions that it takes and the functions that it has.
 *
 * Each call reads the file SCENARIO again and is noted in the file CALLS. standin.py lists the keys.
 */
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

static const struct member { const char *type, *path; char letter; size_t size, offset; } members[] = {
#include "layout.h"
    {0}};

enum { OK = 0, BADPARAM = -1, NOT_CONFIGURED = -5, UNINITIALIZED = -10, VER_MISMATCH = -12,
       UNKNOWN_FIELD = -13, NO_DATA = -14, NOT_WATCHED = -16, NOT_CONNECTED = -21, MAX_LIMIT = -24,
       DUPLICATE_KEY = -26, INSUFFICIENT_SIZE = -31, IN_USE = -34 };
enum { GPU = 1, ALL_GPUS = 0x7fffffff, EMBEDDED = 0x7fffffff, SLOTS = 64 };
typedef struct { char first; } opaque;
typedef uintptr_t id;

/* The scenario */

static char scenario[1 << 17];
static size_t scenario_size;

static void load(void) {
    FILE *file = fopen(getenv("DCGM_STANDIN_SCENARIO"), "r");
    scenario_size = fread(scenario, 1, sizeof scenario - 1, file);
    fclose(file);
    for (size_t i = 0; i < scenario_size; i++)
        if (scenario[i] == '\n' || scenario[i] == '\t') scenario[i] = 0;
}

#define NEXT(text) ((text) + strlen(text) + 1)
#define EACH_KEY(key) for (char *key = scenario; key < scenario + scenario_size; key = NEXT(NEXT(key)))
#define FORMAT(text, format) \
    char text[512]; va_list arguments; va_start(arguments, format); \
    vsnprintf(text, sizeof text, format, arguments); va_end(arguments)

static const char *setting(const char *format, ...) {
    FORMAT(wanted, format);
    EACH_KEY(key) if (!strcmp(key, wanted)) return NEXT(key);
    return NULL;
}

static int numbers(const char *text, unsigned *out) {
    int count = 0;
    for (char *end; text && *text; text = end) out[count++] = strtoul(text, &end, 10);
    return count;
}

static int listed(const char *text, unsigned number) {
    unsigned all[2048];
    for (int count = numbers(text, all); count--;) if (all[count] == number) return 1;
    return 0;
}

static void note(const char *format, ...) {
    FORMAT(line, format);
    FILE *file = fopen(getenv("DCGM_STANDIN_CALLS"), "a");
    fprintf(file, "%s\n", line);
    fclose(file);
}

/* Structures */

static const struct member *find(const char *type, const char *path) {
    for (const struct member *m = members; m->type; m++)
        if (!strcmp(m->type, type) && !strcmp(m->path, path)) return m;
    fprintf(stderr, "libdcgm stand-in: %s has no %s\n", type, path);
    abort();
}

/* The table has the first element of each array. The others follow from that element's size. */
static const struct member *locate(const char *type, const char *path, size_t *offset) {
    char first[256] = "";
    *offset = 0;
    for (char *end = (char *)path; *end; end++) {
        if (*end != '[') { strncat(first, end, 1); continue; }
        size_t index = strtoul(end + 1, &end, 10), array = find(type, first)->size;
        size_t element = find(type, strcat(first, "[0]"))->size;
        if (index * element >= array) return NULL;
        *offset += index * element;
    }
    *offset += find(type, first)->offset;
    return find(type, first);
}

static void put_text(void *base, const char *type, const char *path, const char *text) {
    size_t offset;
    const struct member *m = locate(type, path, &offset);
    if (!m) return; /* Past the end of this release's array. */
    double real = strtod(text, NULL);
    long long whole = strtoull(text, NULL, 0);
    if (m->letter == 's' || m->letter == 'c') strncpy((char *)base + offset, text, m->size);
    else memcpy((char *)base + offset, m->letter == 'f' ? (void *)&real : (void *)&whole, m->size);
}

static void put(void *base, const char *type, long long number, const char *format, ...) {
    FORMAT(path, format);
    char text[32];
    sprintf(text, "%lld", number);
    put_text(base, type, path, text);
}

static unsigned get(void *base, const char *type, const char *path) {
    return *(unsigned *)((char *)base + find(type, path)->offset);
}

/* Writes each key "<topic> <member>" of the scenario. */
static int fill(void *base, const char *type, const char *format, ...) {
    FORMAT(topic, format);
    size_t length = strlen(topic);
    EACH_KEY(key) if (!strncmp(key, topic, length) && key[length] == ' ')
        put_text(base, type, key + length + 1, NEXT(key));
    return OK;
}

/* The row with no path holds a structure's size, and in place of an offset its version. */
static int is(void *base, const char *type) { return *(unsigned *)base == find(type, "")->offset; }
#define NEED(base, type) if (!is(base, type)) return VER_MISMATCH
static void clear(void *base, const char *type) {
    memset(base, 0, find(type, "")->size);
    *(unsigned *)base = find(type, "")->offset;
}

/* The host engine */

static struct set { id id, owner; char name[256]; int count; unsigned kind[1024], item[1024]; }
    groups[SLOTS], field_groups[SLOTS];
static struct watch { id owner; unsigned kind, entity, field; int read; } watches[4096];
static struct { int open, generation; } connections[4096];
static int initialized, embedded, manual, profiling_paused, denylisted[16];
static id last_connection, last_id = 1;
static long long paused_at;

static long long now(void) {
    struct timeval time;
    gettimeofday(&time, NULL);
    return time.tv_sec * 1000000LL + time.tv_usec;
}

static int generation(void) { return atoi(setting("generation")); }

static int forget(id owner) {
    int left = 0;
    for (int i = 0; i < SLOTS; i++) {
        if (groups[i].id && groups[i].owner == owner) groups[i].id = 0, left++;
        if (field_groups[i].id && field_groups[i].owner == owner) field_groups[i].id = 0, left++;
    }
    for (int i = 0; i < 4096; i++) if (watches[i].owner == owner) watches[i].owner = 0, left++;
    return left;
}

static int enter(const char *function, id handle) {
    load();
    note("%s", function);
    while (setting("hang %s", function)) usleep(10000), load();
    if (!initialized) return UNINITIALIZED;
    for (id each = 1; each <= last_connection; each++)
        if (connections[each].open && (setting("down") || connections[each].generation != generation()))
            connections[each].open = 0, forget(each);
    if (handle == EMBEDDED ? !embedded : handle && !connections[handle].open) return NOT_CONNECTED;
    const char *failure = setting("fail %s", function);
    return failure ? atoi(failure) : OK;
}
#define ENTER(handle) int status = enter(__func__, handle); if (status) return status

const char *errorString(int code) {
    switch (code) {
    case BADPARAM: return "Bad parameter";
    case NOT_CONFIGURED: return "Not configured";
    case VER_MISMATCH: return "Version mismatch";
    case NOT_CONNECTED: return "No connection";
    case DUPLICATE_KEY: return "Duplicate key";
    case IN_USE: return "In use";
    default: return NULL;
    }
}

int dcgmInit(void) { note("dcgmInit"); initialized = 1; return OK; }
int dcgmShutdown(void) { note("dcgmShutdown"); initialized = embedded = 0; return OK; }

int dcgmStartEmbedded(unsigned mode, id *handle) {
    ENTER(0);
    if (mode != 1 && mode != 2) return BADPARAM;
    embedded = 1, manual = mode == 2, *handle = EMBEDDED;
    return OK;
}

int dcgmStopEmbedded(id handle) {
    note("dcgmStopEmbedded left=%d", forget(handle));
    embedded = 0;
    return handle == EMBEDDED ? OK : BADPARAM;
}

int dcgmConnect_v2(const char *address, opaque *parameters, id *handle) {
    const char *type = "dcgmConnectV2Params_v2";
    ENTER(0);
    NEED(parameters, type);
    note("connect %s unix=%u timeout=%u persist=%u", address, get(parameters, type, "addressIsUnixSocket"),
         get(parameters, type, "timeoutMs"), get(parameters, type, "persistAfterDisconnect"));
    if (setting("down")) return NOT_CONNECTED;
    *handle = ++last_connection;
    connections[*handle].open = 1, connections[*handle].generation = generation();
    return OK;
}

int dcgmDisconnect(id handle) {
    note("dcgmDisconnect left=%d", forget(handle));
    connections[handle].open = 0;
    return OK;
}

/* Discovery */

static int exists(unsigned kind, unsigned entity) { return listed(setting("entities %u", kind), entity); }

static int list(unsigned kind, int supported, unsigned *out) {
    unsigned all[2048];
    int count = 0, total = numbers(setting("entities %u", kind), all);
    for (int i = 0; i < total; i++)
        if (!supported || !listed(setting("unsupported %u", kind), all[i])) out[count++] = all[i];
    return count;
}

int dcgmGetAllDevices(id handle, unsigned *ids, int *count) {
    ENTER(handle);
    *count = list(GPU, 0, ids);
    return OK;
}

int dcgmGetAllSupportedDevices(id handle, unsigned *ids, int *count) {
    ENTER(handle);
    *count = list(GPU, 1, ids);
    return OK;
}

int dcgmGetEntityGroupEntities(id handle, unsigned kind, unsigned *ids, int *count, unsigned flags) {
    ENTER(handle);
    unsigned all[2048];
    int capacity = *count;
    if ((*count = list(kind, flags & 1, all)) > capacity) return INSUFFICIENT_SIZE;
    memcpy(ids, all, *count * sizeof *all);
    return OK;
}

int dcgmGetDeviceAttributes(id handle, unsigned gpu, opaque *out) {
    ENTER(handle);
    NEED(out, "dcgmDeviceAttributes_v3");
    return exists(GPU, gpu) ? fill(out, "dcgmDeviceAttributes_v3", "attributes %u", gpu) : BADPARAM;
}

int dcgmGetGpuStatus(id handle, unsigned gpu, unsigned *out) {
    ENTER(handle);
    *out = listed(setting("unsupported %u", GPU), gpu) ? 2 : 1;
    return exists(GPU, gpu) ? OK : BADPARAM;
}

int dcgmGetDeviceTopology(id handle, unsigned gpu, opaque *out) {
    ENTER(handle);
    const char *type = "dcgmDeviceTopology_v1";
    if (RELEASE >= 406) { /* Older releases write version 1 without looking at what they were given. */
        if (is(out, "dcgmDeviceTopology_v2")) type = "dcgmDeviceTopology_v2";
        NEED(out, type);
    }
    clear(out, type);
    return fill(out, type, "topology %u", gpu);
}

int dcgmGetNvLinkLinkStatus(id handle, opaque *out) {
    ENTER(handle);
    const char *type = RELEASE < 400 ? "dcgmNvLinkStatus_v3" : "dcgmNvLinkStatus_v4";
    if (RELEASE >= 406 && is(out, "dcgmNvLinkStatus_v5")) type = "dcgmNvLinkStatus_v5";
    NEED(out, type);
    clear(out, type);
    return fill(out, type, "nvlinks");
}

#if RELEASE >= 403
int dcgmGetNvLinkP2PStatus(id handle, opaque *out) {
    ENTER(handle);
    NEED(out, "dcgmNvLinkP2PStatus_v1");
    return fill(out, "dcgmNvLinkP2PStatus_v1", "peers");
}
#endif

int dcgmSelectGpusByTopology(id handle, uint64_t among, unsigned count, uint64_t *chosen, uint64_t hints) {
    ENTER(handle);
    *chosen = 0;
    for (unsigned gpu = 0; gpu < 32 && count; gpu++)
        if (exists(GPU, gpu) && (!among || among >> gpu & 1) && (hints & 1 || !listed(setting("unhealthy"), gpu)))
            *chosen |= 1ULL << gpu, count--;
    return OK;
}

/* Groups */

static struct set *lookup(struct set *sets, id wanted) {
    static struct set all_gpus;
    if (sets == groups && wanted == ALL_GPUS) {
        all_gpus.count = list(GPU, 1, all_gpus.item);
        for (int i = 0; i < all_gpus.count; i++) all_gpus.kind[i] = GPU;
        return &all_gpus;
    }
    for (int i = 0; i < SLOTS; i++) if (sets[i].id == wanted) return &sets[i];
    return NULL;
}
#define LOOKUP(name, sets, wanted) struct set *name = lookup(sets, wanted); if (!name) return NOT_CONFIGURED

static int create(struct set *sets, id handle, const char *name, id *made) {
    struct set *set = lookup(sets, 0);
    if (!set) return MAX_LIMIT;
    *made = set->id = ++last_id, set->owner = handle, set->count = 0;
    strcpy(set->name, name);
    return OK;
}

static int position(struct set *set, unsigned kind, unsigned item) {
    for (int i = 0; i < set->count; i++) if (set->kind[i] == kind && set->item[i] == item) return i;
    return -1;
}

int dcgmGroupCreate(id handle, unsigned type, const char *name, id *made) {
    ENTER(handle);
    return type == 1 ? create(groups, handle, name, made) : BADPARAM;
}

int dcgmGroupDestroy(id handle, id group) {
    ENTER(handle);
    if (group == ALL_GPUS) return NOT_CONFIGURED;
    LOOKUP(set, groups, group);
    set->id = 0;
    return OK;
}

int dcgmGroupAddEntity(id handle, id group, unsigned kind, unsigned entity) {
    ENTER(handle);
    if (group == ALL_GPUS) return NOT_CONFIGURED;
    LOOKUP(set, groups, group);
    if (!exists(kind, entity) || position(set, kind, entity) >= 0) return BADPARAM;
    set->kind[set->count] = kind, set->item[set->count++] = entity;
    return OK;
}

int dcgmGroupRemoveEntity(id handle, id group, unsigned kind, unsigned entity) {
    ENTER(handle);
    if (group == ALL_GPUS) return NOT_CONFIGURED;
    LOOKUP(set, groups, group);
    int i = position(set, kind, entity);
    if (i < 0) return BADPARAM;
    for (set->count--; i < set->count; i++) set->kind[i] = set->kind[i + 1], set->item[i] = set->item[i + 1];
    return OK;
}

int dcgmGroupGetInfo(id handle, id group, opaque *out) {
    ENTER(handle);
    const char *type = RELEASE < 400 ? "dcgmGroupInfo_v2" : "dcgmGroupInfo_v3";
    NEED(out, type);
    LOOKUP(set, groups, group);
    put(out, type, set->count, "count");
    for (int i = 0; i < set->count; i++) {
        put(out, type, set->kind[i], "entityList[%d].entityGroupId", i);
        put(out, type, set->item[i], "entityList[%d].entityId", i);
    }
    return OK;
}

int dcgmGroupGetAllIds(id handle, id *ids, unsigned *count) {
    ENTER(handle);
    ids[0] = 0, ids[1] = 1, *count = 2; /* DCGM's own: all GPUs and all switches. */
    for (int i = 0; i < SLOTS; i++) if (groups[i].id) ids[(*count)++] = groups[i].id;
    return OK;
}

int dcgmFieldGroupCreate(id handle, int count, unsigned short *fields, const char *name, id *made) {
    ENTER(handle);
    if (count < 1 || count >= 128) return BADPARAM;
    for (int i = 0; i < count; i++) if (!setting("field %u", fields[i])) return BADPARAM;
    for (int i = 0; i < SLOTS; i++)
        if (field_groups[i].id && !strcmp(field_groups[i].name, name)) return DUPLICATE_KEY;
    if ((status = create(field_groups, handle, name, made))) return status;
    LOOKUP(set, field_groups, *made);
    for (; set->count < count; set->count++) set->item[set->count] = fields[set->count];
    return OK;
}

int dcgmFieldGroupDestroy(id handle, id group) {
    ENTER(handle);
    LOOKUP(set, field_groups, group);
    set->id = 0;
    return OK;
}

int dcgmFieldGroupGetAll(id handle, opaque *out) {
    const char *type = "dcgmAllFieldGroup_v1";
    ENTER(handle);
    NEED(out, type);
    int count = 0;
    for (struct set *set = field_groups; set < field_groups + SLOTS; set++) {
        if (!set->id) continue;
        char path[64];
        sprintf(path, "fieldGroups[%d].fieldGroupName", count);
        put_text(out, type, path, set->name);
        put(out, type, set->id, "fieldGroups[%d].fieldGroupId", count);
        put(out, type, set->count, "fieldGroups[%d].numFieldIds", count);
        for (int i = 0; i < set->count; i++) put(out, type, set->item[i], "fieldGroups[%d].fieldIds[%d]", count, i);
        count++;
    }
    put(out, type, count, "numFieldGroups");
    return OK;
}

/* Fields */

opaque *DcgmFieldGetById(unsigned short field) {
    static long long meta[64], format[8];
    const char *type = "dcgm_field_meta_t";
    load();
    if (!initialized || !setting("field %u", field)) return NULL;
    put(meta, type, field, "fieldId");
    put_text(meta, type, "tag", setting("field %u", field));
    put(meta, type, (intptr_t)format, "valueFormat");
    fill(meta, type, "meta %u", field);
    fill(format, "dcgm_field_output_format_t", "format %u", field);
    return (opaque *)meta;
}

opaque *DcgmFieldGetByTag(const char *tag) {
    load();
    EACH_KEY(key) if (!strncmp(key, "field ", 6) && !strcmp(NEXT(key), tag)) return DcgmFieldGetById(atoi(key + 6));
    return NULL;
}

static struct watch *watcher(id owner, unsigned kind, unsigned entity, unsigned field) {
    for (struct watch *w = watches; w < watches + 4096; w++)
        if (w->owner && (!owner || w->owner == owner) && w->kind == kind && w->entity == entity && w->field == field)
            return w;
    return NULL;
}

/* As in DCGM, a connection has at most one watcher on a field of an entity. */
static int set_watches(id handle, id group, id field_group, int on) {
    LOOKUP(set, groups, group);
    LOOKUP(fields, field_groups, field_group);
    for (int i = 0; i < set->count; i++)
        for (int j = 0; j < fields->count; j++) {
            struct watch *w = watcher(handle, set->kind[i], set->item[i], fields->item[j]);
            if (w && !on) w->owner = 0;
            if (w || !on) continue;
            for (w = watches; w->owner; w++) {}
            *w = (struct watch){handle, set->kind[i], set->item[i], fields->item[j], 0};
        }
    return OK;
}

int dcgmWatchFields(id handle, id group, id fields, long long microseconds, double age, int samples) {
    ENTER(handle);
    note("watch every=%lld age=%g samples=%d", microseconds, age, samples);
    return set_watches(handle, group, fields, 1);
}

int dcgmUnwatchFields(id handle, id group, id fields) {
    ENTER(handle);
    return set_watches(handle, group, fields, 0);
}

int dcgmUpdateAllFields(id handle, int wait) {
    ENTER(handle);
    for (int i = 0; i < 4096; i++) watches[i].read |= wait;
    return OK;
}

int dcgmEntitiesGetLatestValues(id handle, opaque *entities, unsigned entity_count, unsigned short *fields,
                                unsigned field_count, unsigned flags, opaque *values) {
    const char *type = "dcgmFieldValue_v2", *pair = "dcgmGroupEntityPair_t";
    ENTER(handle);
    if (!entity_count || entity_count > (RELEASE < 400 ? 64 : 1024) || !field_count || field_count > 128)
        return BADPARAM;
    for (unsigned i = 0; i < entity_count * field_count; i++) {
        char *out = (char *)values + i * find(type, "")->size;
        char *asked = (char *)entities + i / field_count * find(pair, "")->size;
        unsigned kind = get(asked, pair, "entityGroupId"), entity = get(asked, pair, "entityId");
        unsigned field = fields[i % field_count];
        const char *letter = setting("meta %u fieldType", field);
        const char *text = setting("value %u %u %u", kind, entity, field);
        struct watch *w = watcher(0, kind, entity, field);
        int waiting = w && manual && handle == EMBEDDED && !w->read;
        status = !letter ? UNKNOWN_FIELD : !w && !(flags & 1) ? NOT_WATCHED : !text || waiting ? NO_DATA : OK;
        clear(out, type);
        put(out, type, kind, "entityGroupId");
        put(out, type, entity, "entityId");
        put(out, type, field, "fieldId");
        put(out, type, letter ? *letter : 'i', "fieldType");
        put(out, type, status, "status");
        if (status) continue;
        put(out, type, setting("frozen") ? atoll(setting("frozen")) : paused_at ? paused_at : now(), "ts");
        if (profiling_paused && field > 1000) text = *letter == 'd' ? "140737488355328" : "0x7ffffffffffffff0";
        const char *path = *letter == 'd' ? "value.dbl" : *letter == 's' ? "value.str"
                         : *letter == 'b' ? "value.blob" : "value.i64";
        put_text(out, type, path, text);
    }
    return OK;
}

/* The host engine itself */

int dcgmModuleGetStatuses(id handle, opaque *out) {
    const char *type = "dcgmModuleGetStatuses_v1";
    ENTER(handle);
    NEED(out, type);
    put(out, type, 12, "numStatuses"); /* One more than any release has. */
    for (int i = 0; i < 12; i++) {
        put(out, type, i, "statuses[%d].id", i);
        put(out, type, i ? denylisted[i] : paused_at ? 5 : 3, "statuses[%d].status", i);
    }
    return OK;
}

int dcgmModuleDenylist(id handle, unsigned module) {
    ENTER(handle);
    if (module >= 12) return BADPARAM;
    if (module == 0) return IN_USE;
    denylisted[module] = 1;
    return OK;
}

int dcgmIntrospectGetHostengineMemoryUsage(id handle, opaque *out, int wait) {
    ENTER(handle);
    NEED(out, "dcgmIntrospectMemory_v1");
    return wait ? fill(out, "dcgmIntrospectMemory_v1", "memory") : NO_DATA;
}

int dcgmIntrospectGetHostengineCpuUtilization(id handle, opaque *out, int wait) {
    ENTER(handle);
    NEED(out, "dcgmIntrospectCpuUtil_v1");
    return wait ? fill(out, "dcgmIntrospectCpuUtil_v1", "cpu") : NO_DATA;
}

int dcgmProfPause(id handle) { ENTER(handle); profiling_paused = 1; return OK; }
int dcgmProfResume(id handle) { ENTER(handle); profiling_paused = 0; return OK; }
int dcgmPauseTelemetryForDiag(id handle) { ENTER(handle); paused_at = now(); return OK; }
int dcgmResumeTelemetryForDiag(id handle) { ENTER(handle); paused_at = 0; return OK; }
