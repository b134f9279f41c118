# The C types of own.py.

cimport cython

from instrument._kernel.calls cimport *

cdef double nan
cdef long long PAGE, _RARE_LENGTH

cdef class ProcFile:
    cdef public int descriptor
    cdef unsigned long long inode
    cdef object _device, _path, _tools, __weakref__
    cdef bint _missing

    @cython.locals(text=bytes, chunk=bytes)
    cpdef bytes read(self)
    cpdef bint recover(self) except -1

@cython.final
cdef class Own:
    cdef long long spent, _floor, _mark_faults, _single_at
    cdef ProcFile _io, _statm, _status, _threads
    cdef double _mark

    @cython.locals(text=bytes)
    cdef bytes _read(self, ProcFile file)
    @cython.locals(found=in_io)
    cdef in_io io(self, ours) except *
    @cython.locals(pages=in_pages)
    cdef (double, double) memory(self) except *
    cdef double peak(self, long long most_resident, long long faults) except? -1
    @cython.locals(used=in_rusage, mark=double, faults=cython.longlong)
    cpdef reset_peak(self)
    @cython.locals(count=double)
    cdef double threads(self, long long faults) except -1
    @cython.locals(folder=ProcFile, links=cython.longlong)
    cdef double _count_threads(self) except -1
