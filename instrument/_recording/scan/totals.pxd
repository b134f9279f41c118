# The C types of totals.py.

cimport cython

from instrument._recording.scan.fields cimport *

cdef Py_ssize_t _FIELD_COUNT, _NUMBERS_AT, _CHECKSUM_SIZE
cdef Py_ssize_t _WALL, _CPU, _START_MEMORY, _PEAK, _BUSY, _ENERGY, _OVERLAPPED
cdef Py_ssize_t _MOST_SLOW_CALLS, _MOST_MESSAGES, _MOST_LEVELS, _MOST_QUICK_NAMES
cdef Py_ssize_t _NODE_BYTES, _USAGE_BYTES, _CALL_BYTES, _PROCESS_BYTES, _LEVEL_BYTES, _ID_BYTES
cdef double _NAN, _LONG_ENOUGH_FOR_CORES

@cython.final
cdef class Sketch:
    cdef public long long count
    cdef public double low, high, first, sum, squares
    cdef public object values
    cdef long long[::1] buckets
    cdef readonly Py_ssize_t first_bucket

    cpdef void add(self, double value)
    cpdef void add_to_bucket(self, Py_ssize_t bucket, long long count)
    @cython.locals(at=Py_ssize_t, shift=double)
    cpdef void merge(self, Sketch other)
    cdef Py_ssize_t size(self)

@cython.final
cdef class Levels:
    cdef public long long calls, stride
    cdef public list thinned
    cdef public tuple latest

    cpdef void add(self, long long start, double memory)
    cdef bint _latest_is_kept(self)

@cython.locals(at=Py_ssize_t, value=double)
cdef double _number(bytes record, Py_ssize_t index) noexcept
cdef bint _is_known(double value) noexcept

@cython.final
cdef class UsageTotals:
    cdef public long long calls, calls_sharing_a_gpu
    cdef public double gpu_busy_time, gpu_watched_time, most_cores
    cdef public double[::1] figures
    cdef public Sketch cpu, peaks
    cdef public dict levels

    @cython.locals(
        index=Py_ssize_t, value=double, wall=double, cpu=double, peak=double, busy=double, overlapped=bint,
        levels=Levels,
    )
    cpdef double add(self, bytes record, str process, long long start) except? -1
    cdef void _add_figure(self, Py_ssize_t at, double calls, double total, double most)
    @cython.locals(at=Py_ssize_t)
    cdef void merge(self, UsageTotals other)
    @cython.locals(at=Py_ssize_t)
    cpdef usage(self)

@cython.final
cdef class Node:
    cdef public str name
    cdef public Node parent
    cdef public Py_ssize_t depth
    cdef public dict children, failures, stacks
    cdef public long long count, errors, killed, open, engine_tasks, first_start, last_end, slow_above
    cdef public double total_ns, self_ns, doubtful_ns
    cdef public Sketch times
    cdef public UsageTotals used
    cdef public list longest
    cdef public object recent_ids, gpu_caveats
    cdef public bint is_rare, takes_new_names
    cdef bytes _encoded_name
    cdef list _quick_children

    @cython.locals(above=Node, node=Node)
    cpdef Node child(self, str name)
    @cython.locals(node=Node, encoded=bytes, name=str, is_own_child=bint)
    cdef Node child_at(self, bytes data, Py_ssize_t at, Py_ssize_t size)
    @cython.locals(node=Node)
    cpdef Node other(self)
    cpdef void remove(self, Node child)
    @cython.locals(node=Node)
    cdef Node common_ancestor(self, Node other)
    cdef void add(self, long long start, long long end, long long duration, long long covered)
    @cython.locals(at=Py_ssize_t)
    cpdef void add_slow(self, long long duration, call)
    cpdef void merge(self, Node other)
    @cython.locals(size=Py_ssize_t, levels=Levels)
    cpdef Py_ssize_t size(self)
