"""The recording: its format, writer, reader and retention. `docs/format.md` describes the bytes.

Each process appends to a journal of its own through a shared mapping. A store costs no system call and
outlives the process, so one mechanism gives speed, crash safety, an outage buffer and offline analysis.
"""
