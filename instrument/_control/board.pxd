# The C types of board.py.

cimport cython
from libc.stdint cimport uint64_t

from instrument._kernel.calls cimport *

cdef Py_ssize_t _ANSWER_AT, _GPU_ANSWER_AT, _SPIKE_AT, _SWITCHES, _MARK_AT_OPEN, _HIDDEN_PEAKS

@cython.final
cdef class Board:
    cdef object _path, _area, _words, _slots, _ids, _requests, _limits, _spawners
    cdef list _free
    cdef Py_ssize_t _last_slot
    cdef double _last_interval

    cpdef bint flag(self, at) except -1
    cpdef post_mark(self, uint64_t mark)
    cpdef post_hidden_peaks(self, Py_ssize_t count)
    cpdef set_flag(self, at, value=*)
    cpdef post_switches(self, uint64_t voluntary, uint64_t involuntary)
    @cython.locals(slot=Py_ssize_t)
    cpdef Py_ssize_t post(self, uint64_t task, double interval, bint per_task, bytes gpu) except -1
    @cython.locals(sampled=bint)
    cpdef withdraw(self, Py_ssize_t slot, uint64_t task)
