/* Reads a process's counters of memory, as often as its stacks. _stacks/footprint.py makes sense of them. */
#include "sampling.h"

#include <fcntl.h>
#include <unistd.h>

/* `statm` is the cheapest file, but adds shared memory and mapped files together. `status` tells them apart. */
#define READ_STATUS_AFTER (1 << 20)
/* In `stat`, counted from the end of the name. */
#define FIELDS_BEFORE_FAULTS 8

static int
open_file(pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

void
open_footprint(Footprint *footprint, pid_t pid)
{
    *footprint = (Footprint){.pid = pid, .statm_file = open_file(pid, "statm"), .stat_file = -1};
}

void
close_footprint(Footprint *footprint)
{
    if (footprint->statm_file >= 0) {
        close(footprint->statm_file);
    }
    if (footprint->stat_file >= 0) {
        close(footprint->stat_file);
    }
}

static long long
read_shared_memory(Footprint *footprint)
{
    static const char label[] = "\nRssShmem:";
    char text[4096];
    int file = open_file(footprint->pid, "status");
    if (file < 0) {
        return footprint->shared;
    }
    read_file(file, text, sizeof text);
    close(file);
    char *line = strstr(text, label);
    return line ? strtoll(line + strlen(label), NULL, 10) << 10 : footprint->shared;
}

static long long
read_faults(Footprint *footprint)
{
    char text[512];
    if (footprint->stat_file < 0) {
        footprint->stat_file = open_file(footprint->pid, "stat");
    }
    read_file(footprint->stat_file, text, sizeof text);
    char *field = strrchr(text, ')');
    for (int i = 0; field && i < FIELDS_BEFORE_FAULTS; i++) {
        field = strchr(field + 1, ' ');
    }
    return field ? strtoll(field, NULL, 10) : footprint->faults;
}

int
read_footprint(Footprint *footprint)
{
    char text[160], *rest;
    if (read_file(footprint->statm_file, text, sizeof text) <= 0) {
        return 0;
    }
    strtoll(text, &rest, 10);
    long long resident = strtoll(rest, &rest, 10) * getpagesize();
    long long not_anonymous = strtoll(rest, &rest, 10) * getpagesize();
    if (!resident) {
        return 0; /* It is ending. */
    }
    Footprint before = *footprint;
    footprint->anonymous = resident - not_anonymous;
    if (llabs(not_anonymous - footprint->not_anonymous) >= READ_STATUS_AFTER) {
        footprint->not_anonymous = not_anonymous;
        footprint->shared = read_shared_memory(footprint);
    }
    if (footprint->counts_faults) {
        footprint->faults = read_faults(footprint);
    }
    return footprint->anonymous != before.anonymous || footprint->shared != before.shared || footprint->faults != before.faults;
}
