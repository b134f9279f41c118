"""How the processes of a run on one host find and talk to their sampler and exporter.

Everything goes through small files in a private, node-local folder, and nobody needs an answer in order to go
on. So a sampler that is stopped, slow or dead cannot hold up the program. None of it is part of the recording.
"""
