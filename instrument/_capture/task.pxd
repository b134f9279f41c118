# The C types of task.py. The ledger is not among them, since that would load it at import.

cimport cython

from instrument._capture.usage.totals cimport Account, Edge
from instrument._capture.core.hot cimport Sink, Span, State

cdef extern from "primitives.h":
    int set_item "PyDict_SetItem"(object mapping, object key, object value) except -1
    object lookup "in_lookup"(object mapping, object key, object missing)

cdef object _modules, _TASK_KEY, _UNKNOWN, _PROVIDER_SLOT, _PROVIDER_NAME, profile
cdef State state
cdef int PLAIN, GENERATOR, FIRST, FINAL

cdef class TaskSink(Sink):
    cdef public object ledger
    cdef public str mode
    cdef public double interval, peak_due
    cdef public bint gpu, sampled

cdef class Task:
    cdef public object _name, _links
    cdef public Span _span
    cdef public Account _account
    cdef public bint _may_await
    cdef object _attributes, _interval, _sampler, _on_finish, _gpu, _turn, _record, _usage
    cdef str _mode
    cdef int _kind
    cdef object __weakref__

    cdef _prepare(self, name, attributes, interval, sampler, on_finish)
    cpdef __enter__(self)
    @cython.locals(span=Span)
    cpdef _make_span(self, name)
    @cython.locals(account=Account, mode=str, shared=bint, per_task=bint, interval=double, process_peak=double)
    cdef _open(self, TaskSink sink, Span span)
    @cython.locals(span=Span, account=Account, measured=bint)
    cpdef __exit__(self, kind, error, traceback)
    @cython.locals(last=Edge, slot=Py_ssize_t, record=bytes)
    cpdef _close(self, TaskSink sink, Span span, Account account)
    @cython.locals(span=Span)
    cpdef _conclude(self, attributes)
    cpdef bytes _first_record(self, bytes record)
    cpdef bytes _usage_record(self, bytes record, Account account, Edge last)
