# The C types of lanes.py.

cimport cython

ctypedef unsigned long long number

@cython.locals(
    starts=number[::1], ends=number[::1], ids=number[::1], parents=number[::1], stacks=list, stack=list, lane_of=dict,
    at=Py_ssize_t, row=Py_ssize_t, top=Py_ssize_t, lane=Py_ssize_t, start=number, parent=number,
)
cpdef Py_ssize_t assign(table, unsigned int[::1] ordered, unsigned int[::1] lanes)

@cython.locals(
    starts=number[::1], ends=number[::1], ordered=cython.uint[::1], open_rows=list, found=list, stack=list, own=list,
    at=Py_ssize_t, row=Py_ssize_t, top=Py_ssize_t,
)
cpdef list lines(table, rows, unsigned int[::1] lanes)

@cython.final
cdef class _Growing:
    cdef readonly long long start, end, longest
    cdef readonly Py_ssize_t row, spans, errors

    cdef void add(self, Py_ssize_t row, long long start, long long end, bint failed) noexcept

@cython.locals(
    starts=number[::1], ends=number[::1], at=Py_ssize_t, row=Py_ssize_t, first=cython.longlong, start=cython.longlong,
    end=cython.longlong, cell_length=cython.longlong, current_cell=cython.longlong, is_long=bint, bar=_Growing,
    short_bar=_Growing, long_bar=_Growing,
)
cpdef list merge(table, unsigned int[::1] line, Py_ssize_t width, set whole, set errors)
