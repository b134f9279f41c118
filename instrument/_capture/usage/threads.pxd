# The C types of threads.py.

cimport cython

from instrument._capture.usage.totals cimport Edge
from instrument._kernel.calls cimport *

@cython.final
cdef class TaskThread:
    cdef public object native_id, stack, user, system, io, clock, seen_io, children, spawned, last_clock
    cdef object _ours, _process_ours, _known
    cdef dict _files
    cdef double _known_at

    cpdef disown(self, int index, long long count)
    cpdef io_at(self, Edge edge)
    @cython.locals(found=in_io)
    cpdef _io_in(self, file, TaskThread reader)
