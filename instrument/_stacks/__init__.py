"""What the two ways of sampling stacks share: the sampler's reader outside a process, and a thread inside it."""
