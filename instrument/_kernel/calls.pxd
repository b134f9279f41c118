# What the compiled modules use in place of calls.py, which is itself never compiled.

cdef extern from "calls.h":
    ctypedef struct in_rusage:
        double user, system
        long long peak, faults, voluntary, involuntary
    ctypedef struct in_cpu:
        double user, system
    ctypedef struct in_io:
        long long size
        double read, written, disk_read, disk_written
    ctypedef struct in_pages:
        long long size
        double resident, files

    bint isnan(double number)
    in_rusage process_usage "in_process_usage"()
    in_rusage reaped_usage "in_reaped_usage"()
    in_cpu thread_cpu "in_thread_cpu"(bint fresh)
    bint has_children "in_has_children"()
    long long count_links "in_count_links"(int descriptor, unsigned long long inode)
    bytes read_at "in_read_at"(int descriptor, Py_ssize_t offset)
    void keep_exit_status "in_keep_exit_status"(const char *path)
    in_io io_counts "in_io_counts"(int descriptor, object ours, long long spent)
    in_pages page_counts "in_page_counts"(int descriptor)
    unsigned long long word_at "in_word_at"(object view, Py_ssize_t index)
    void set_word "in_set_word"(object view, Py_ssize_t index, unsigned long long word)
    void add_to_word "in_add_to_word"(object view, Py_ssize_t index, long long count)
