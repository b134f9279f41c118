"""Checks our figures on a physical GPU that is otherwise idle: `python -m tests.gpu.hardware -o FILE`."""
