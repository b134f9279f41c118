# The C types of totals.py.

cimport cython

from instrument._recording.scan.fields cimport *

cdef Py_ssize_t _FIELD_COUNT, _WALL, _CPU, _START_MEMORY, _PEAK, _BUSY, _ENERGY, _OVERLAPPED
cdef Py_ssize_t _SLOWEST, _MESSAGES, _LEVELS, _QUICK_NAMES
cdef double _NAN, _LONG_ENOUGH_FOR_CORES

@cython.final
cdef class Sketch:
    cdef public long long count
    cdef public double low, high, first, sum, squares
    cdef public object values
    cdef public long long[::1] buckets

    cpdef add(self, double value)

@cython.final
cdef class Levels:
    cdef public long long calls, stride
    cdef public list thinned
    cdef public tuple latest

    cpdef add(self, long long start, double memory)

@cython.locals(value=double)
cdef double _number(bytes numbers, Py_ssize_t index) noexcept

@cython.final
cdef class UsageTotals:
    cdef public long long calls, sharing
    cdef public double busy, watched, most_cores
    cdef public double[::1] figures
    cdef public Sketch cpu, peaks
    cdef public dict levels

    @cython.locals(
        index=Py_ssize_t, value=double, wall=double, cpu=double, peak=double, busy=double, overlapped=bint,
        levels=Levels,
    )
    cpdef double add(self, bytes record, str process, long long start) except? -1
    @cython.locals(at=Py_ssize_t)
    cpdef usage(self)

@cython.final
cdef class Node:
    cdef public str name
    cdef public Node parent
    cdef public Py_ssize_t depth
    cdef public dict children, failures, stacks
    cdef public long long count, errors, killed, open, engine_tasks, first_start, last_end, bar
    cdef public double total_ns, self_ns, doubt_ns
    cdef public Sketch times
    cdef public UsageTotals used
    cdef public list longest
    cdef public object recent, gpu_caveats
    cdef bytes _encoded
    cdef list _quick

    cpdef Node holder(self)
    @cython.locals(above=Node, node=Node)
    cpdef Node child(self, str name)
    @cython.locals(node=Node, encoded=bytes)
    cdef Node child_at(self, bytes data, Py_ssize_t at, Py_ssize_t size)
    cdef add(self, long long start, long long end, long long duration, long long covered)
    @cython.locals(at=Py_ssize_t)
    cpdef add_slow(self, long long duration, call)
