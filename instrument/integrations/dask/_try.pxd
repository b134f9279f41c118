# The C types of _try.py.

cimport cython

from instrument._capture.core.hot cimport LiveSpan
from instrument._capture.task cimport Task

cdef object describe, put, _get_context

cdef class DaskTry(Task):
    cdef public object result
    cdef object _ending, _range

    cpdef __enter__(self)
    @cython.locals(span=LiveSpan, last=dict, rescheduled=bint)
    cpdef __exit__(self, kind, error, traceback)
