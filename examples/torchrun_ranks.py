"""Data-parallel training on CPU, in which rank 1 has a slow disk and the others wait for it.

torchrun --nproc-per-node 3 examples/torchrun_ranks.py
instrument report --by rank
"""

import time

import torch
import torch.distributed as dist

from instrument import iterate, monitored, profile

STEPS = 10
SLOW_RANK = 1


def batches(rank):
    generator = torch.Generator().manual_seed(rank)
    for _ in range(STEPS):
        time.sleep(0.2 if rank == SLOW_RANK else 0.01)
        inputs = torch.randn(256, 64, generator=generator)
        yield inputs, inputs.sum(dim=1, keepdim=True)


@monitored
def train(rank):
    weights = torch.zeros(64, 1, requires_grad=True)
    for inputs, targets in iterate("load", batches(rank)):
        with profile("gradient"):
            loss = torch.nn.functional.mse_loss(inputs @ weights, targets)
            (gradient,) = torch.autograd.grad(loss, weights)
        with profile("all_reduce"):
            dist.all_reduce(gradient)
        with torch.no_grad():
            weights -= 0.2 * gradient / dist.get_world_size()
    return loss.item()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    loss = train(dist.get_rank())
    if dist.get_rank() == 0:
        print(f"loss after {STEPS} steps: {loss:.4f}")
    dist.destroy_process_group()
