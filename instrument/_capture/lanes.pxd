# The C types of lanes.py.

cimport cython

@cython.final
cdef class Lane:
    cdef public object native_id, stack, user, system, io, clock, seen_io, children, spawned, last_clock
    cdef object _process_ours
    cdef list _ours
    cdef dict _files
    cdef tuple _known

    cpdef disown(self, int index, count)
    cpdef io_at(self, process_io)
