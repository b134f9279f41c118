# The C types of own.py.

cimport cython

cdef extern from "calls.h":
    tuple process_usage "in_process_usage"()
    long long count_links "in_count_links"(int descriptor, unsigned long long inode)
    bytes read_start "in_read_start"(int descriptor)

cdef class ProcFile:
    cdef public int descriptor
    cdef object inode, _device, _path, _tools, __weakref__
    cdef bint _missing

    cpdef bytes read(self)
    cpdef bint recover(self) except -1

@cython.final
cdef class Own:
    cdef long long spent, _floor, _mark_faults, _single_at
    cdef ProcFile _io, _statm, _status, _threads
    cdef bytes _io_start, _io_end, _memory_text
    cdef tuple _raw_io, _memory
    cdef object _mark

    @cython.locals(text=bytes)
    cdef bytes _read(self, ProcFile file)
    @cython.locals(text=bytes, at=Py_ssize_t)
    cdef tuple io(self, ours)
    @cython.locals(text=bytes)
    cdef tuple memory(self)
    cdef object peak(self, tuple used)
    @cython.locals(folder=ProcFile, links=cython.longlong)
    cdef object _count_threads(self)
    cdef object threads(self, long long faults)
