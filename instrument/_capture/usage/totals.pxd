# The C types of totals.py.

cimport cython
from libc.math cimport isnan
from libc.stdint cimport uint64_t

from instrument._capture.core.hot cimport LiveSpan

cdef extern from "primitives.h":
    bytes numbers_record "in_numbers_record"(int kind, uint64_t time, uint64_t span, ...)

cdef object _NO_IO
cdef double nan
cdef int USAGE, _PLAIN

@cython.final
@cython.freelist(8)
@cython.no_gc
cdef class Edge:
    cdef public double others_user, others_system, read, written, disk_read, disk_written, memory
    cdef public double own_user, own_system, own_io, resident, resident_files, mark, threads
    cdef public long long time, children, reaped_peak, reaped_faults, forks
    cdef public long long most_resident, faults, voluntary, involuntary, journal, huge_pages
    cdef public bint blind, is_partial
    cdef public object tree, child_marks

    cdef copy_counters(self, Edge other)
    cdef bytes record(self, int kind, uint64_t span)

@cython.final
@cython.freelist(8)
cdef class TaskTotals:
    cdef public int kind, open_children
    cdef public TaskTotals parent
    cdef public Edge first
    cdef public LiveSpan span
    cdef public uint64_t span_id, greenlet
    cdef public Py_ssize_t slot
    cdef public bint is_open, exact, wakes_sampler, running
    cdef public bint overlapped, stepped, counts_by_thread, cpu_is_ambiguous, interrupts_another
    cdef public double user, system, other_cpu, peak, thread_user, thread_system
    cdef public double doubtful_cpu, doubtful_io, sampled_subprocess_cpu, cpu_at_last_split
    cdef public tuple io
    cdef public object thread, seen, thread_io, inside

    cdef prepare(self, int kind, TaskTotals parent, LiveSpan span)
    cpdef start_counting(self)
    cpdef add_child(self, TaskTotals child)
    cpdef add_io(self, tuple after, tuple before)
    @cython.locals(
        first=Edge, reaped=bint, peak_exact=bint, max_children=cython.longlong, max_threads=double, wall_time=double,
        cpu_user=double, cpu_system=double, cpu_time=double, start_memory=double, peak_memory=double,
        memory_growth=double, read_bytes=double, write_bytes=double, disk_read_bytes=double, disk_write_bytes=double,
        peak_gpu_memory=double, gpu_utilization=double, gpu_energy=double,
    )
    cdef bytes usage_record(self, Edge last)
    @cython.locals(first=Edge, user=double, system=double, own=double, total=double, in_kernel=double)
    cdef (double, double, double) _cpu(self, Edge last) except *
    @cython.locals(first=Edge, read=double, written=double, disk_read=double, disk_written=double)
    cdef (double, double, double, double) _io(self, Edge last) except *
    @cython.locals(first=Edge, own=double)
    cdef double _peak(self, Edge last, bint reaped) except? -1

cdef double _raised(double figure, sampled) except? -1
