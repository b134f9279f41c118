# The C types of ledger.py.

cimport cython

from instrument._capture.account cimport Account, Edge
from instrument._capture.lanes cimport Lane
from instrument._kernel.own cimport Own

cdef extern from "calls.h":
    tuple process_usage "in_process_usage"()
    tuple reaped_usage "in_reaped_usage"()
    tuple thread_cpu "in_thread_cpu"(bint fresh)
    bint has_children "in_has_children"()

@cython.final
cdef class Ledger:
    cdef object _lock, _last_thread
    cdef long long _turns, _stuck_at
    cdef public object abandoned, process_peak, forks
    cdef public bint resets
    cdef public list newly_overlapped
    cdef bint _published_resets, _has_proc
    cdef object _journal_bytes, _board, _tree, _local, _sharing, _ours, _our_faults
    cdef double _our_user, _our_system
    cdef Own _own
    cdef Lane _main
    cdef dict _open
    cdef Account _innermost

    cpdef turn(self)
    cdef Lane _lane(self)
    @cython.locals(lane=Lane, edge=Edge, account=Account, any_child=bint)
    cpdef Account open(self, int kind, Account parent, board)
    @cython.locals(lane=Lane, edge=Edge, first=Edge)
    cpdef Edge close(self, Account account)
    cdef tuple _process_io(self, Lane lane)
    cdef _disown_reads(self, Lane lane)
    @cython.locals(user=double, system=double)
    cdef _read_counters(self, Edge edge, Lane lane, bint any_child, tuple mine)
    @cython.locals(own=Own, memory=tuple)
    cdef _read_memory(self, Edge edge, Lane lane)
    @cython.locals(own=Own, account=Account)
    cdef bint _reset_mark(self, Edge edge, Lane lane) except -1
