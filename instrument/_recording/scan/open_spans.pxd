# The C types of open_spans.py.

cimport cython
from libc.stdint cimport uint64_t

from instrument._recording.scan.fields cimport *
from instrument._recording.scan.totals cimport Node

cdef Py_ssize_t _FLAGS_AT, _SIZE_AT, _SUBJECT_AT, _PARENT_AT, _TRACE_HIGH_AT, _TRACE_LOW_AT, _THREAD_AT
cdef Py_ssize_t _NAME_SIZE_AT, _NAME_AT, _CHECKSUM_SIZE, _FIRST_INTERVALS, _MOST_INTERVALS, _SLOTS

@cython.final
cdef class Coverage:
    cdef long long[::1] edges
    cdef public long long total, settled_until, busy_since
    cdef public Py_ssize_t open_children
    cdef Py_ssize_t count

    cdef void reset(self, long long start) noexcept
    cdef void child_began(self, long long start) noexcept
    cpdef void add(self, long long start, long long end)
    @cython.locals(first=Py_ssize_t, after=Py_ssize_t)
    cdef void _unite(self, long long start, long long end)
    @cython.locals(moved=Py_ssize_t, edge=Py_ssize_t)
    cdef void _move(self, Py_ssize_t source, Py_ssize_t target)
    cdef void _grow(self)
    @cython.locals(forgotten=Py_ssize_t)
    cpdef void settle(self, Py_ssize_t keep)
    cdef void cut(self, long long end)

cdef class Cursor

@cython.final
cdef class OpenSpan:
    cdef readonly uint64_t id, thread
    cdef readonly long long order
    cdef readonly Cursor cursor
    cdef readonly Coverage covered
    cdef bytes data
    cdef Py_ssize_t at
    cdef public OpenSpan parent
    cdef public Node node
    cdef public long long start, end, offset
    cdef public list notes
    cdef public bytes usage
    cdef public set child_errors
    cdef public tuple rare_path
    cdef public int flags, stage
    cdef public bint failed, has_children, is_shared

    cdef void read_begin(self, Cursor cursor, bytes data, Py_ssize_t at)
    cdef uint64_t parent_id(self) noexcept
    cdef uint64_t trace_high(self) noexcept
    cdef uint64_t trace_low(self) noexcept
    cdef uint64_t thread_id(self) noexcept
    cdef Node node_under(self, Node above)
    cdef bint began_with_attributes(self) noexcept
    cpdef bytes begin_record(self)
    cpdef void release_segment(self)
    @cython.locals(records=bytes)
    cpdef call(self, long long end)

@cython.final
cdef class OpenSpans:
    cdef list _slots
    cdef dict _others
    cdef long long _begun
    cdef readonly Py_ssize_t count

    @cython.locals(span=OpenSpan)
    cpdef OpenSpan get(self, uint64_t span_id)
    @cython.locals(slot=Py_ssize_t)
    cpdef void add(self, OpenSpan span)
    @cython.locals(slot=Py_ssize_t)
    cpdef void remove(self, OpenSpan span)
    cpdef list unordered(self)

@cython.final
cdef class Cursor:
    cdef readonly object source, process
    cdef readonly str name
    cdef readonly dict thread_keys
    cdef readonly OpenSpans open
    cdef public bytes data
    cdef public Py_ssize_t at, clock
    cdef public long long offset, ended, unmatched, last_time, last_end, lost_until
    cdef public double peak_memory
    cdef public Cursor parent_cursor
