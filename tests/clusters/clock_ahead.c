/* Preloaded, it puts the wall clock CLOCK_AHEAD seconds ahead, or an hour.
   Time namespaces shift only the monotonic clocks. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    const char *ahead = getenv("CLOCK_AHEAD");
    if (!failed && clock == CLOCK_REALTIME)
        now->tv_sec += ahead ? atol(ahead) : 3600;
    return failed;
}
