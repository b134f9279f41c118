# The C types of task.py.

cimport cython
from libc.stdint cimport uint64_t

from instrument._capture.account cimport Account, Edge
from instrument._capture.hot cimport Sink, Span

cdef extern from "primitives.h":
    bytes note_record "in_note_record"(int kind, uint64_t time, uint64_t span, str text, bytes attributes)
    bytes numbers_record "in_numbers_record"(int kind, uint64_t time, uint64_t span, object numbers)
    bytes simple_attributes "in_simple_attributes"(object data)

cdef object _modules, _set_item, _TASK_KEY, _UNKNOWN

cdef _keep(Span span, bytes records)
@cython.locals(link=str)
cdef _write_links(Span span, targets)

cdef class Task:
    cdef public object _name, _span, _links
    cdef object _attributes, _interval, _sampler, _on_finish, _kind, _slot, _gpu, _mode, _turn, _numbers, _usage
    cdef object __weakref__
    cdef public Account _account

    cpdef _make_span(self, name)
    @cython.locals(span=Span)
    cpdef _conclude(self, attributes)
    @cython.locals(account=Account, first=Edge)
    cdef _open(self, Sink sink, Span span)
    @cython.locals(last=Edge)
    cpdef _close(self, Sink sink, Span span, Account account)
    cpdef _first_numbers(self, numbers)
    cpdef _adjust(self, numbers, seen, first, last)
