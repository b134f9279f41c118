# The C types of account.py.

cimport cython

cdef object _NO_IO, _UNKNOWN_IO

@cython.final
cdef class Edge:
    cdef public double user, system
    cdef public long long time, children, reaped_peak, reaped_faults
    cdef public bint blind
    cdef public tuple io, own
    cdef public object forks, tree, child_marks
    cdef public object resident, resident_files, memory, mark, threads

    @cython.locals(io=tuple, own=tuple)
    cpdef tuple numbers(self)

@cython.final
cdef class Account:
    cdef public int kind, children
    cdef public Account parent
    cdef public Edge first
    cdef public bint is_open, exact, overlapped, blurred, stepped, running
    cdef public double user, system, shared, settled, claim
    cdef public tuple io
    cdef public object span, home, peak, thread_cpu, thread_io, inside

    cpdef add_io(self, tuple after, tuple before)
    @cython.locals(first=Edge, reaped=bint, exact=bint, io=tuple, children=cython.longlong)
    cpdef list usage(self, Edge last, seen, journal_bytes)
    @cython.locals(first=Edge, user=double, system=double, total=double)
    cdef tuple _cpu(self, Edge last)
    cdef tuple _io(self, Edge last, journal_bytes)
    @cython.locals(first=Edge)
    cdef object _peak(self, Edge last, bint reaped)
