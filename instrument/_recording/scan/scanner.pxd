# The C types of scanner.py.

cimport cython
from libc.stdint cimport uint64_t

from instrument._recording.scan.fields cimport *
from instrument._recording.scan.totals cimport Node, UsageTotals

cdef long long _DONE, _LATEST
cdef int _BEGIN, _END, _EVENT, _STATUS, _RENAME, _USAGE, _SAMPLE, _GPU, _MARK, _ATTRIBUTES, _ERROR
cdef Py_ssize_t _ROWS, _SMALLEST, _FLAGS_AT, _SIZE_AT, _TIME_AT, _SUBJECT_AT, _PARENT_AT, _HIGH_AT, _LOW_AT
cdef Py_ssize_t _THREAD_AT, _NAME_SIZE_AT, _NAME_AT, _TEXT_SIZE_AT, _TEXT_AT, _MOST_INTERVALS, _MOST_NOTES
cdef bytes _ENGINE_KEY, _GPU_KEY
cdef object _make_call, _Call
cdef Node _NO_NODE

cdef long long _moment(long long recorded, long long offset) noexcept

@cython.final
cdef class Hints:
    cdef public dict missed, early, names

@cython.final
@cython.freelist(255)
@cython.no_gc
cdef class Interval:
    cdef public long long start, end
    cdef public Interval before

cdef class Cursor

@cython.final
@cython.freelist(64)
cdef class Frame:
    cdef public uint64_t id
    cdef public Cursor cursor
    cdef public Frame parent
    cdef public Node node
    cdef public long long start, end, offset, floor, since, covered
    cdef readonly bytes data
    cdef readonly Py_ssize_t at
    cdef public Py_ssize_t intervals, active
    cdef public list notes
    cdef public bytes usage
    cdef public Interval latest
    cdef public set failed_children
    cdef public int flags
    cdef public bint failed, ended, counted, has_children, doubtful, detached

    cdef reset(self)
    @cython.locals(later=Interval, found=Interval, new=Interval, before=cython.longlong)
    cpdef cover(self, long long start, long long end)
    @cython.locals(found=Interval, count=Py_ssize_t)
    cpdef settle(self, Py_ssize_t keep)
    @cython.locals(found=Interval)
    cdef cut(self, long long end)
    cpdef bytes begin_record(self)
    cpdef uint64_t thread(self)
    @cython.locals(records=bytes)
    cpdef call(self, long long end)

@cython.final
cdef class Cursor:
    cdef public object source
    cdef public str name
    cdef public dict open
    cdef public bytes data
    cdef public Py_ssize_t at, clock
    cdef public long long offset, latest, ended, missing, gap_end, last_end
    cdef public double peak
    cdef public Cursor above
    cdef public Frame innermost

@cython.final
cdef class Scanner:
    cdef public Node root
    cdef public long long since, until, horizon
    cdef public Hints given, found
    cdef public dict cursors, busy, gone, folded, details
    cdef public list killed, nodes, owners
    cdef public Py_ssize_t remember, rows
    cdef public object crossing
    cdef public unsigned long long[::1] columns
    cdef list _turns
    cdef int _opening

    @cython.locals(turns=list, turn=tuple, time=cython.longlong, limit=cython.longlong)
    cpdef bint run(self, long long stop) except -1
    @cython.locals(time=cython.longlong)
    cdef long long _advance(self, Cursor cursor, long long limit)
    @cython.locals(
        data=bytes, at=Py_ssize_t, length=Py_ssize_t, kind=int, size=cython.longlong, recorded=cython.longlong,
        time=cython.longlong, begins=bint, key=object, frame=Frame,
    )
    cdef long long _scan(self, Cursor cursor, long long limit)
    @cython.locals(frame=Frame, known=Frame, parent=Frame, number=uint64_t, above=Node)
    cdef Frame _begin(self, Cursor cursor, key, bytes data, Py_ssize_t at, long long offset)
    @cython.locals(frame=Frame, recorded=cython.longlong)
    cpdef Frame frame(self, Cursor cursor, bytes data, Py_ssize_t at, long long offset)
    @cython.locals(frame=Frame, other=Cursor)
    cdef Frame _find_parent(self, Cursor cursor, key)
    cdef _note_early(self, Frame frame)
    @cython.locals(kind=int, size=cython.longlong, text=bytes)
    cpdef note(self, Frame frame, bytes record)
    @cython.locals(parent=Frame, cursor=Cursor, start=cython.longlong, node=Node)
    cpdef end(self, Frame frame, long long end)
    @cython.locals(node=Node, cursor=Cursor, peak=double, records=bytes, note=bytes)
    cdef _add_usage(self, Frame frame, bytes record)
    cdef _add_failure(self, Frame frame, Frame parent, long long end)
    @cython.locals(data=bytes, at=Py_ssize_t, row=Py_ssize_t)
    cdef _add_row(self, Frame frame, long long end)
    @cython.locals(frames=list, parents=set, frame=Frame, node=Node, common=Node)
    cpdef Node node_at(self, Cursor cursor, uint64_t thread, long long time)
