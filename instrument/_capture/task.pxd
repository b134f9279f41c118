# The C types of task.py. `EdgeReader` is not among them, since that would load it at import.

cimport cython

from instrument._capture.usage.totals cimport TaskTotals, Edge
from instrument._capture.core.hot cimport BaseRecorder, LiveSpan, Switch

cdef extern from "primitives.h":
    int set_item "PyDict_SetItem"(object mapping, object key, object value) except -1
    bint has_frames "in_has_frames"(int count)
    object lookup "in_lookup"(object mapping, object key, object missing)

cdef object _modules, _TASK_KEY, _UNKNOWN, _PROVIDER_SLOT, _PROVIDER_NAME, profile
cdef Switch session
cdef int PLAIN, GENERATOR, FIRST, FINAL

cdef class Task:
    cdef public object _name, _links
    cdef public LiveSpan _span
    cdef public TaskTotals _totals
    cdef public bint _may_await
    cdef object _attributes, _interval, _sampler, _on_finish, _gpu, _turn, _record, _usage
    cdef str _mode
    cdef int _kind
    cdef object __weakref__

    cdef _prepare(self, name, attributes, interval, sampler, on_finish)
    cpdef __enter__(self)
    @cython.locals(span=LiveSpan)
    cpdef _make_span(self, name)
    @cython.locals(totals=TaskTotals, mode=str, shared=bint, per_task=bint, interval=double, process_peak=double)
    cdef _open(self, BaseRecorder recorder, LiveSpan span)
    @cython.locals(span=LiveSpan, totals=TaskTotals, measured=bint)
    cpdef __exit__(self, kind, error, traceback)
    @cython.locals(last=Edge, slot=Py_ssize_t, record=bytes)
    cpdef _close(self, BaseRecorder recorder, LiveSpan span, TaskTotals totals)
    @cython.locals(span=LiveSpan)
    cpdef _conclude(self, attributes)
    cpdef bytes _first_record(self, bytes record)
    cpdef bytes _usage_record(self, bytes record, TaskTotals totals, Edge last)
