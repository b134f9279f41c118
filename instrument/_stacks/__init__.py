"""Writes sampled stacks. `_remote` reads them out of a process, and `_recording.stacks` reads them back.

A stack comes from one of three sources: `outside`, by the sampler; `inside`, by a thread; or `crash`, by
`faulthandler`. All go to a `log.StackLog`, with the memory that `growth` charges to them, at the rate that `pace`
allows. `origin` says whose code a frame is, and `scripts` settles that for a process's script.
"""
