/* The twins of calls.py, for Linux. They keep the GIL: none of them waits, and a thread that gives the GIL up
   beside a busy one gets it back only milliseconds later. */

#include <Python.h>
#include <errno.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static inline double in_seconds(struct timeval time) { return (double)time.tv_sec + time.tv_usec * 0.000001; }

/* The first `count` fields of `Rusage`. */
static inline PyObject *in_usage(int who, int count) {
    struct rusage used;
    if (getrusage(who, &used) != 0) return PyErr_SetFromErrno(PyExc_OSError);
    double times[] = {in_seconds(used.ru_utime), in_seconds(used.ru_stime)};
    long long counts[] = {used.ru_maxrss * 1024LL, (long long)used.ru_minflt + used.ru_majflt, used.ru_nvcsw,
                          used.ru_nivcsw};
    PyObject *fields = PyTuple_New(count);
    for (int at = 0; fields && at < count; at++) {
        PyObject *field = at < 2 ? PyFloat_FromDouble(times[at]) : PyLong_FromLongLong(counts[at - 2]);
        if (field) PyTuple_SET_ITEM(fields, at, field);
        else Py_CLEAR(fields);
    }
    return fields;
}

static inline PyObject *in_process_usage(void) { return in_usage(RUSAGE_SELF, 6); }

static inline PyObject *in_reaped_usage(void) { return in_usage(RUSAGE_CHILDREN, 4); }

static inline PyObject *in_thread_cpu(int fresh) {
    struct timespec now;
    if (!fresh) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return in_usage(RUSAGE_THREAD, 2);
}

static inline int in_has_children(void) {
    siginfo_t info;
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 || errno != ECHILD;
}

static inline long long in_count_links(int descriptor, unsigned long long inode) {
    struct stat info;
    return fstat(descriptor, &info) == 0 && info.st_ino == inode ? (long long)info.st_nlink : 0;
}

static inline PyObject *in_read_start(int descriptor) {
    char text[4096];
    ssize_t size = pread(descriptor, text, sizeof text, 0);
    return PyBytes_FromStringAndSize(text, size < 0 ? 0 : size);
}

static inline int in_is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

static inline PyObject *in_word_numbers(PyObject *text) {
    long long numbers[16];
    int count = 0;
    const char *at = PyBytes_AS_STRING(text), *end = at + PyBytes_GET_SIZE(text);
    for (; count < 16; count++) {
        while (at < end && in_is_space(*at)) at++;
        if (at == end) break;
        long long number = 0;
        for (int digits = 0; at < end && !in_is_space(*at); at++, digits++)
            number = number < 0 || digits == 18 || *at < '0' || *at > '9' ? -1 : number * 10 + (*at - '0');
        numbers[count] = number;
    }
    PyObject *words = PyTuple_New(count);
    for (int index = 0; words && index < count; index++) {
        PyObject *word = numbers[index] < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(numbers[index]);
        if (word) PyTuple_SET_ITEM(words, index, word);
        else Py_CLEAR(words);
    }
    return words;
}
