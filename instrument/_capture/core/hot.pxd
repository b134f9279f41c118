# The C types of hot.py.

cimport cython
from libc.stdint cimport int64_t, uint64_t

cdef extern from "primitives.h":
    uint64_t clock "in_clock"()
    uint64_t thread_id "in_thread_id"()
    uint64_t thread_serial "in_thread_serial"()
    uint64_t random_bits "in_random_bits"(int bits)
    void reseed "in_reseed"(object seed)
    bytes begin_record "in_begin_record"(
        int flags, int64_t time, uint64_t span, uint64_t parent, uint64_t high, uint64_t low, uint64_t thread,
        str name, bytes attributes,
    )
    bytes end_record "in_end_record"(int64_t time, uint64_t span)
    bytes note_record "in_note_record"(int kind, int64_t time, uint64_t span, str text, bytes attributes, int flags)
    str link_text "in_link_text"(uint64_t high, uint64_t low, uint64_t span, int flags)
    bint has_frames "in_has_frames"(int count)
    bint is_encodable "in_is_encodable"(str text)
    bytes simple_attribute "in_simple_attribute"(object key, object value)
    bytes simple_attributes "in_simple_attributes"(object data)
    object new_object "in_new_object"(object kind)
    int set_function_attribute "in_set_function_attribute"(object function, object name, object value) except -1
    object copy_as "in_copy_as"(object kind, object outer)
    int set_item "PyDict_SetItem"(object mapping, object key, object value) except -1
    int byte_at "in_byte_at"(object buffer, Py_ssize_t index) except -1
    int store "in_store"(object write, bytes record) except -1
    object set_variable "in_set_variable"(object setter, object value)
    object lookup "in_lookup"(object mapping, object key, object missing)

cdef object _slow, _null, _get_context, _set_context, _reset_context, _Context, _Remote, _SPAN_KEY, _PROVIDER_SLOT, _PROVIDER_NAME
cdef tuple _TRACE_FLAGS
cdef Py_ssize_t _MAX_NAME, _MOST_LATE, _LONGEST_LATE
cdef int _OF_A_TRACE, _RARE, _INHERITED, _DELEGATED, _TRACED, _ORIGIN, _ATTRIBUTES, _LINK, _LINK_IDS

cdef class BaseRecorder:
    cdef public object unforked, write
    cdef public set open
    cdef public list backlog
    cdef public uint64_t ended, due, thread, root_high, root_low, root_parent
    cdef public bint plain, plain_roots, plain_remotes
    cdef public int root_flags
    cdef public object edges
    cdef public str mode
    cdef public double interval, peak_due
    cdef public bint gpu, sampled

    cpdef put(self, record, spans)

cdef class Switch:
    cdef public BaseRecorder recorder
    cdef public bint off

    @cython.locals(recorder=BaseRecorder)
    cpdef BaseRecorder started(self)

cdef Switch _session

cdef bint _has_no_provider() except -1

@cython.final
@cython.freelist(16)
cdef class LiveSpan:
    cdef public object label, data, details, late, outer, inner, reset_token
    cdef public BaseRecorder recorder
    cdef public bytes record
    cdef public uint64_t id, high, low
    cdef public int64_t ended_at
    cdef public int flags
    cdef dict __dict__
    cdef object __weakref__

    @cython.locals(recorder=BaseRecorder)
    cpdef object __enter__(self)
    @cython.locals(recorder=BaseRecorder)
    cpdef object __exit__(self, kind, error, traceback)
    @cython.locals(
        above=LiveSpan, name=str, attributes=bytes, record=bytes, flags=int,
        high=uint64_t, low=uint64_t, parent_id=uint64_t, now=uint64_t,
    )
    cpdef object _begin(self, BaseRecorder recorder, outer)
    @cython.locals(record=bytes, now=int64_t)
    cpdef _end(self, BaseRecorder recorder, time=*)
    @cython.locals(record=bytes)
    cpdef _open(self, BaseRecorder recorder, time, uint64_t parent, str name, bytes attributes)
    @cython.locals(record=bytes)
    cpdef bytes _note(self, int kind, str text, bytes attributes, int flags=*, time=*)
    @cython.locals(late=dict, encoded=bytes)
    cpdef bint _set_simply(self, key, value) except -1

    cpdef bint _is_ours(self) except -1
    cpdef _store(self, bytes records)
    cpdef bytes _out_of_frames(self)
    cpdef _keep(self, bytes records)
    cpdef _conclude(self, attributes)
    cpdef _adopt(self, source)
    @cython.locals(number=uint64_t)
    cpdef str _link(self)
    @cython.locals(now=uint64_t, link=str)
    cpdef _write_links(self, targets)

cdef bint _is_only_inherited(LiveSpan span) except -1

@cython.locals(span=LiveSpan)
cpdef object profile(event_type, extra_data=*)

@cython.final
@cython.freelist(16)
@cython.no_gc
cdef class Current:
    cdef object source, name, attributes
    cdef LiveSpan span

    @cython.locals(span=LiveSpan)
    cpdef object __enter__(self)
