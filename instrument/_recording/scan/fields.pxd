from libc.stdint cimport uint64_t

cdef extern from "fields.h":
    int u8 "in_u8"(bytes data, Py_ssize_t at)
    Py_ssize_t u16 "in_u16"(bytes data, Py_ssize_t at)
    long long u32 "in_u32"(bytes data, Py_ssize_t at)
    uint64_t u64 "in_u64"(bytes data, Py_ssize_t at)
    long long i64 "in_i64"(bytes data, Py_ssize_t at)
    double f64 "in_f64"(bytes data, Py_ssize_t at)
    bint is_whole "in_is_whole"(bytes data, Py_ssize_t at, Py_ssize_t end)
    bint holds "in_holds"(bytes data, Py_ssize_t at, Py_ssize_t size, bytes text)
    Py_ssize_t bucket_of "in_bucket_of"(double value)
