# The C types of edges.py.

cimport cython
from libc.stdint cimport uint64_t

from instrument._capture.usage.totals cimport TaskTotals, Edge
from instrument._capture.usage.threads cimport TaskThread
from instrument._control.board cimport Board
from instrument._kernel.calls cimport *
from instrument._kernel.own cimport Own

cdef extern from "primitives.h":
    uint64_t clock "in_clock"()
    uint64_t thread_id "in_thread_id"()

cdef int PLAIN
cdef long long _SLACK, _MANY_TASKS, _MOST_READINGS, _WORTH_WATCHING
cdef double nan
cdef object _modules

@cython.final
cdef class EdgeReader:
    cdef public Board board
    cdef public long long journal_bytes, process_peak, forks
    cdef public bint resets
    cdef public double sampler_deadline
    cdef object _lock, _tree, _local, _overlap, _ours
    cdef uint64_t _last_thread
    cdef long long _turns, _stuck_at, _our_faults
    cdef bint _has_proc, _counts_spawns
    cdef Edge _last_full
    cdef double _our_user, _our_system, _reaped_cpu
    cdef Own _own
    cdef TaskThread _main
    cdef list _abandoned
    cdef dict _open
    cdef set _asides, _hidden
    cdef TaskTotals _innermost

    @cython.locals(thread=uint64_t)
    cpdef turn(self)
    cdef TaskThread _thread(self)
    @cython.locals(thread=TaskThread, parent=TaskTotals, nested=bint)
    cpdef open(self, TaskTotals totals, double interval, bint per_task, bytes gpu)
    @cython.locals(first=Edge, mark=cython.longlong)
    cdef _post(self, Board board, TaskTotals totals, double interval, bint per_task, bytes gpu)
    @cython.locals(edge=Edge, any_child=bint, resetting=bint, cpu=in_cpu)
    cdef _read_first(self, TaskTotals totals, TaskThread thread)
    @cython.locals(full=Edge, reaped=in_rusage)
    cdef bint _may_read_partially(self, int patience) except -1
    @cython.locals(edge=Edge, cpu=in_cpu)
    cdef _read_partial_first(self, TaskTotals totals, TaskThread thread)
    @cython.locals(edge=Edge, full=Edge, own=Own, journal=cython.longlong, resident=double, files=double)
    cdef Edge _partial_edge(self, TaskThread thread)
    @cython.locals(edge=Edge)
    cdef Edge _last_edge(self, TaskTotals totals)
    @cython.locals(slot=Py_ssize_t)
    cdef _withdraw(self, TaskTotals totals)
    @cython.locals(thread=TaskThread, edge=Edge, first=Edge, rise=double)
    cpdef Edge close(self, TaskTotals totals)
    @cython.locals(found=in_io)
    cdef in_io _process_io(self, TaskThread thread) except *
    cdef _disown_reads(self, TaskThread thread)
    @cython.locals(mine=in_rusage)
    cdef _read_own_usage(self, Edge edge, bint ending)
    @cython.locals(reaped=in_rusage, io=in_io, faults=cython.longlong)
    cdef _read_counters(self, Edge edge, TaskThread thread, bint any_child)
    @cython.locals(own=Own, journal=cython.longlong, resident=double, files=double)
    cdef _read_memory(self, Edge edge, TaskThread thread)
    @cython.locals(own=Own, totals=TaskTotals, first=Edge, used=in_rusage)
    cdef bint _reset_mark(self, Edge edge, TaskThread thread) except -1
