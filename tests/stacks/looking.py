"""One look at another process, without the sampler's rows and their accounting."""


def look(process):
    """Each thread of a `RemoteProcess`, with its stack and cause. One that is ready counts as on a CPU."""
    for thread in process._to_ask_again:
        process.look_again(thread)
    process.visit()
    process.readings.clear()
    looks = ((thread, thread.look) for thread in process._threads.values())
    return [(thread, seen[0], seen[1]) for thread, seen in looks if seen and seen[0] and seen[1]]
