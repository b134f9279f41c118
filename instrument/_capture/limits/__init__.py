"""Stops a task that passes its limit. Nothing here is imported until a task has one.

1. Opening the task posts its limits for the sampler (`enforcement`), which measures memory from outside.
2. A thread of ours (`watcher`) wakes at the task's deadline, or when the sampler says that memory has passed the limit.
3. It sets a trap (`traps`) in the task's frames, so that the task's own thread calls us before each instruction.
4. That thread (`threads`) raises `TaskStopped` at the first place where this leaves no lock held (`safe_points`).
   A thread that is blocked is woken first (`blocking`), and a coroutine that is waiting is cancelled instead.
5. Closing the task turns the stop into `LimitExceeded`, and ends what is left of its `subprocesses`.

No exception is ever sent from one thread to another, since the sender cannot choose where it arrives.
"""
