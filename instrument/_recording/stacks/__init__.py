"""Reads back the stacks that `instrument._stacks` wrote.

| module | job |
| --- | --- |
| `reader` | turns a journal into samples |
| `stretches` | puts a host's samples, and the lives of its processes, in order of time |
| `wait_graph` | says who holds the run up at one moment |
| `division` | gives each sample its part of the wall clock, before the scan joins it to a span |
| `lookup` | answers questions about one thread or moment without reading the whole run |
| `places`, `profile` | say which line one stack is charged to, and add those up |
"""
