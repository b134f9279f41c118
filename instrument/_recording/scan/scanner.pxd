# The C types of scanner.py.

cimport cython
from libc.stdint cimport uint64_t

from instrument._recording.scan.fields cimport *
from instrument._recording.scan.open_spans cimport Cursor, OpenSpan
from instrument._recording.scan.totals cimport Node, UsageTotals

cdef long long _LATEST, _DONE
cdef int _OPEN, _DOUBTFUL, _ORPHANED, _ENDED, _COUNTED, _STATUS_ERROR, _FAILED_ROW
cdef int _BEGIN, _END, _EVENT, _STATUS, _RENAME, _ATTRIBUTES, _FIRST, _FINAL, _USAGE, _SAMPLE, _GPU, _MARK
cdef Py_ssize_t _SMALLEST, _SMALLEST_BEGIN, _SMALLEST_NOTE, _FLAGS_AT, _SIZE_AT, _TIME_AT, _SUBJECT_AT, _NAME_SIZE_AT
cdef Py_ssize_t _BATCH_ROWS, _MOST_NOTES, _MOST_NOTES_FOR_ROWS, _MOST_SPARES
cdef bytes _ENGINE_KEY, _GPU_KEY

cdef long long _moment(long long recorded, long long offset) noexcept

@cython.final
cdef class Hints:
    cdef public dict missed, early, renamed

@cython.final
cdef class Rows:
    cdef Py_ssize_t count
    cdef long long marks_left
    cdef bint keeps_edges
    cdef unsigned long long[::1] _numbers
    cdef list _nodes, _processes, _details, _marks

    @cython.locals(row=Py_ssize_t)
    cdef void add(self, OpenSpan span, long long end)
    @cython.locals(records=list, note=bytes, kind=int)
    cdef bytes _records(self, OpenSpan span)
    cdef void add_mark(self, OpenSpan span, bytes event)

@cython.final
cdef class Scanner:
    cdef readonly Node root
    cdef readonly Hints given, found
    cdef readonly dict cursors, busy, ended_parents
    cdef readonly long long since, until
    cdef public long long horizon
    cdef public dict folded_parents
    cdef public list killed
    cdef public Py_ssize_t recent_ids
    cdef public object on_crossing
    cdef public Rows rows
    cdef list _turns, _spares
    cdef long long _scheduled
    cdef int _early_depth

    @cython.locals(turns=list, turn=tuple, time=cython.longlong, limit=cython.longlong)
    cpdef bint run(self, long long stop) except -1
    cdef bint _batch_is_full(self) noexcept
    @cython.locals(time=cython.longlong)
    cdef long long _advance(self, Cursor cursor, long long limit)
    @cython.locals(
        data=bytes, at=Py_ssize_t, length=Py_ssize_t, kind=int, size=cython.longlong, recorded=cython.longlong,
        time=cython.longlong,
    )
    cdef long long _scan(self, Cursor cursor, long long limit)

    @cython.locals(span=OpenSpan, parent=OpenSpan, parent_id=uint64_t, above=Node)
    cdef OpenSpan _begin(self, Cursor cursor, bytes data, Py_ssize_t at, long long offset)
    cdef void _restate(self, OpenSpan span, bytes data, Py_ssize_t at, long long offset)
    @cython.locals(span=OpenSpan)
    cpdef OpenSpan new_span(self, Cursor cursor, bytes data, Py_ssize_t at, long long offset)
    @cython.locals(parent=OpenSpan, other=Cursor)
    cdef OpenSpan _find_parent(self, Cursor cursor, uint64_t parent_id)
    cdef OpenSpan _ended_parent(self, parent_id)
    @cython.locals(cursor=Cursor)
    cdef OpenSpan _begin_early(self, parent_id)
    cdef void _note_early(self, OpenSpan span)
    cdef void _note_rare_path(self, OpenSpan span, Node above)

    @cython.locals(span=OpenSpan, is_about_a_span=bint)
    cdef void _read_other(self, Cursor cursor, bytes record)
    @cython.locals(kind=int)
    cpdef void add_note(self, OpenSpan span, bytes record)
    @cython.locals(above=Node)
    cdef void _rename(self, OpenSpan span, str name)
    cdef void _add_mark(self, OpenSpan span, bytes event, long long time)

    @cython.locals(span=OpenSpan)
    cdef void _read_end(self, Cursor cursor, uint64_t span_id, long long recorded)
    @cython.locals(parent=OpenSpan, start=cython.longlong)
    cpdef void end(self, OpenSpan span, long long end)
    @cython.locals(before=cython.longlong)
    cpdef void cover(self, OpenSpan parent, long long start, long long end)
    @cython.locals(node=Node, cursor=Cursor, duration=cython.longlong, counted_from=cython.longlong)
    cdef void _count(self, OpenSpan span, OpenSpan parent, long long end)
    @cython.locals(node=Node, cursor=Cursor, peak=double, attributes=bytes, note=bytes)
    cdef void _count_usage(self, OpenSpan span, bytes usage)
    cdef void _count_failure(self, OpenSpan span, OpenSpan parent, long long end)

    @cython.locals(spans=list, parents=set, span=OpenSpan, common=Node)
    cpdef Node node_at(self, Cursor cursor, uint64_t thread, long long time)
