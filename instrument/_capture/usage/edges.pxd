# The C types of edges.py.

cimport cython
from libc.stdint cimport uint64_t

from instrument._capture.usage.totals cimport Account, Edge
from instrument._capture.usage.threads cimport Lane
from instrument._control.board cimport Board
from instrument._kernel.calls cimport *
from instrument._kernel.own cimport Own

cdef extern from "primitives.h":
    uint64_t clock "in_clock"()
    uint64_t thread_id "in_thread_id"()

cdef int PLAIN
cdef long long _SLACK

@cython.final
cdef class Ledger:
    cdef public Board board
    cdef public long long journal_bytes, process_peak, forks
    cdef public bint resets
    cdef object _lock, _tree, _local, _sharing, _ours
    cdef uint64_t _last_thread
    cdef long long _turns, _stuck_at, _our_faults
    cdef bint _published_resets, _has_proc
    cdef double _our_user, _our_system
    cdef Own _own
    cdef Lane _main
    cdef list _abandoned
    cdef dict _open
    cdef Account _innermost

    @cython.locals(thread=uint64_t)
    cpdef turn(self)
    cdef Lane _lane(self)
    @cython.locals(lane=Lane, parent=Account, nested=bint)
    cpdef open(self, Account account, double interval, bint per_task, bytes gpu)
    @cython.locals(edge=Edge, any_child=bint, cpu=in_cpu)
    cdef _read_first(self, Account account, Lane lane)
    @cython.locals(slot=Py_ssize_t)
    cdef _withdraw(self, Account account)
    @cython.locals(lane=Lane, edge=Edge, first=Edge)
    cpdef Edge close(self, Account account)
    cdef in_io _process_io(self, Lane lane) except *
    cdef _disown_reads(self, Lane lane)
    @cython.locals(mine=in_rusage)
    cdef _read_own_usage(self, Edge edge, bint ending)
    @cython.locals(reaped=in_rusage, io=in_io, faults=cython.longlong)
    cdef _read_counters(self, Edge edge, Lane lane, bint any_child)
    @cython.locals(own=Own, journal=cython.longlong, resident=double, files=double)
    cdef _read_memory(self, Edge edge, Lane lane)
    @cython.locals(own=Own, account=Account, used=in_rusage)
    cdef bint _reset_mark(self, Edge edge, Lane lane) except -1
