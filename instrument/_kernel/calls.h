/* The twins of calls.py, for Linux. They keep the GIL: none of them waits, and a thread that gives the GIL up
   beside a busy one gets it back only milliseconds later. */

#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

typedef struct { double user, system; long long peak, faults, voluntary, involuntary; } in_rusage;
typedef struct { double user, system; } in_cpu;
typedef struct { long long size; double read, written, disk_read, disk_written; } in_io;
typedef struct { long long size; double resident, files; } in_pages;

static inline double in_seconds(struct timeval time) { return (double)time.tv_sec + time.tv_usec * 0.000001; }

static in_rusage in_usage(int who) {
    struct rusage used = {0};
    getrusage(who, &used);
    return (in_rusage){in_seconds(used.ru_utime), in_seconds(used.ru_stime), used.ru_maxrss * 1024LL,
                       (long long)used.ru_minflt + used.ru_majflt, used.ru_nvcsw, used.ru_nivcsw};
}

static inline in_rusage in_process_usage(void) { return in_usage(RUSAGE_SELF); }

static inline in_rusage in_reaped_usage(void) { return in_usage(RUSAGE_CHILDREN); }

static inline in_cpu in_thread_cpu(int fresh) {
    struct timespec now;
    if (!fresh) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    in_rusage used = in_usage(RUSAGE_THREAD);
    return (in_cpu){used.user, used.system};
}

static inline int in_has_children(void) {
    siginfo_t info;
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 || errno != ECHILD;
}

static inline long long in_count_links(int descriptor, unsigned long long inode) {
    struct stat info;
    return fstat(descriptor, &info) == 0 && info.st_ino == inode ? (long long)info.st_nlink : 0;
}

static inline PyObject *in_read_at(int descriptor, Py_ssize_t offset) {
    char text[4096];
    ssize_t size = pread(descriptor, text, sizeof text, offset);
    return PyBytes_FromStringAndSize(text, size < 0 ? 0 : size);
}

#ifdef __GLIBC__
typedef struct { pid_t pid; char path[]; } in_exit_note;

static inline void in_write_exit_status(int status, void *argument) {
    in_exit_note *note = argument;
    if (!(status &= 0xff) || getpid() != note->pid) return;
    int descriptor = open(note->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0) return;
    dprintf(descriptor, "{\"status\": %d}", status);
    close(descriptor);
}

static inline void in_keep_exit_status(const char *path) {
    in_exit_note *note = malloc(sizeof *note + strlen(path) + 1);
    if (!note) return;
    note->pid = getpid();
    strcpy(note->path, path);
    on_exit(in_write_exit_status, note);
}
#else
static inline void in_keep_exit_status(const char *path) {}
#endif

/* `view` is a memoryview of 64-bit integers that is never released. */
static inline long long *in_words(PyObject *view) { return PyMemoryView_GET_BUFFER(view)->buf; }

static inline unsigned long long in_word_at(PyObject *view, Py_ssize_t index) {
    return (unsigned long long)__atomic_load_n(in_words(view) + index, __ATOMIC_ACQUIRE);
}

static inline void in_set_word(PyObject *view, Py_ssize_t index, unsigned long long word) {
    __atomic_store_n(in_words(view) + index, (long long)word, __ATOMIC_RELEASE);
}

static inline void in_add_to_word(PyObject *view, Py_ssize_t index, long long count) { in_words(view)[index] += count; }

static inline int in_is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

enum { IN_SHORT_FILE = 512, IN_WORDS = 12 };

/* The start of a file, and its first words as whole numbers. -1 is a word that is none, and -2 is no word. */
typedef struct { long long size, at[IN_WORDS]; char text[IN_SHORT_FILE]; } in_short_file;

static inline void in_read_words(int descriptor, in_short_file *file) {
    ssize_t size = pread(descriptor, file->text, sizeof file->text, 0);
    file->size = size < 0 ? 0 : size;
    const char *at = file->text, *end = at + file->size;
    for (int count = 0; count < IN_WORDS; count++) {
        while (at < end && in_is_space(*at)) at++;
        long long number = at == end ? -2 : 0;
        for (int digits = 0; at < end && !in_is_space(*at); at++, digits++)
            number = number < 0 || digits == 18 || *at < '0' || *at > '9' ? -1 : number * 10 + (*at - '0');
        file->at[count] = number;
    }
}

static inline in_io in_io_counts(int descriptor, PyObject *ours, long long spent) {
    in_short_file file;
    in_read_words(descriptor, &file);
    const long long *at = file.at, *less = in_words(ours);
    if (at[1] < 0 || at[3] < 0 || at[9] < 0 || at[11] < 0 || memcmp(file.text, "rchar:", 6))
        return (in_io){file.size, NAN, NAN, NAN, NAN};
    return (in_io){file.size, at[1] - less[0] - spent, at[3] - less[1], at[9] - less[2], at[11] - less[3]};
}

static inline in_pages in_page_counts(int descriptor) {
    in_short_file file;
    in_read_words(descriptor, &file);
    const long long *at = file.at;
    if (at[7] != -2 || at[4] || at[6] || at[1] < 0 || at[2] < 0) return (in_pages){file.size, NAN, NAN};
    return (in_pages){file.size, at[1], at[2]};
}
