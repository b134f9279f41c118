"""Measures a task: reads the kernel's counters at its edges, and divides them between tasks that overlap."""
