# The C types of own.py.

cimport cython

cdef extern from "calls.h":
    tuple process_usage "in_process_usage"()
    long long count_links "in_count_links"(int descriptor, unsigned long long inode)
    bytes read_start "in_read_start"(int descriptor)
    tuple word_numbers "in_word_numbers"(bytes text)

@cython.locals(at=tuple)
cpdef tuple io_less(bytes text, ours, spent)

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
    cdef object _mark

    @cython.locals(text=bytes)
    cdef bytes _read(self, ProcFile file)
    cdef tuple io(self, ours)
    @cython.locals(pages=tuple)
    cdef tuple memory(self)
    cdef object peak(self, tuple used)
    @cython.locals(folder=ProcFile, links=cython.longlong)
    cdef object _count_threads(self)
    cdef object threads(self, long long faults)
