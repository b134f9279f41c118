"""How much a span for each step slows the PyTorch example."""

import contextlib
import statistics
import sys
import time

from harness import HERE

from instrument import profile

STEPS = 3000


def slowdown():
    """Median seconds for a step with a span and without. They take turns, so that drift hits both alike."""
    sys.path.insert(0, str(HERE.parent / "examples"))
    import torch
    import train_torch

    torch.set_num_threads(1)
    model = train_torch.network()
    optimizer = torch.optim.Adam(model.parameters())
    images, labels = next(iter(torch.utils.data.DataLoader(train_torch.load()[0], 50)))
    times = [], []
    for step in range(STEPS):
        began = time.perf_counter()
        with contextlib.nullcontext() if step % 2 else profile("step"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        times[step % 2].append(time.perf_counter() - began)
    return list(map(statistics.median, times))
