"""This process's part in a run: which run it is, the recorder that writes to it, and the link to its sampler."""
