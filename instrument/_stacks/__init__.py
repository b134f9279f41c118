"""Sampled stacks: how they are written, from outside a process or inside it, and what they mean when they are read."""
