"""Trains a small convolutional network on handwritten digits, on a GPU if there is one.

    pip install torch scikit-learn
    instrument run examples/train_torch.py
    instrument run examples/train_torch.py --workers 2

In the report, `wait for data` is the time for which the loop stood still, and `step` the time that it computed.
Each image is distorted on its way in, which the loop waits for unless workers on spare cores do it meanwhile.

The data is the copy in scikit-learn of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak,
1998, UCI Machine Learning Repository): 1,797 images of 8 by 8 pixels.
"""

import argparse
import itertools

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

import instrument
from instrument import iterate, monitored, profile

HELD_OUT = 297


class Distorted(Dataset):
    """Each image turned, scaled and moved a little, anew each time."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index : index + 1]
        transform = torch.eye(2, 3) + 0.05 * torch.randn(1, 2, 3)
        grid = nn.functional.affine_grid(transform, image.shape, align_corners=False)
        return nn.functional.grid_sample(image, grid, align_corners=False)[0], self.labels[index]


@monitored
def load():
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    images = torch.tensor(images / 16, dtype=torch.float32).reshape(-1, 1, 8, 8)[order]
    labels = torch.tensor(labels)[order]
    return Distorted(images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


@monitored
def train(model, optimizer, batches, device):
    for images, labels in iterate("wait for data", batches):
        with profile("step") as span:
            with profile("forward"):
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            with profile("backward"):
                optimizer.zero_grad()
                loss.backward()
            with profile("update"):
                optimizer.step()
            span.set_attribute("loss", loss.item())


@monitored
@torch.no_grad()
def evaluate(model, images, labels, device):
    return (model(images.to(device)).argmax(1).cpu() == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10, help="passes over the data (default 10)")
    parser.add_argument("--steps", type=int, help="train for this many steps instead")
    parser.add_argument("--workers", type=int, default=0, help="processes that load data (default 0)")
    options = parser.parse_args()

    # Kernels run asynchronously. Without this, their time would fall in whichever span next waits for one.
    instrument.configure(gpu_sync=torch.cuda.is_available())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The network is too small to gain from more.

    training, held_out = load()
    loader = DataLoader(training, 50, shuffle=True, num_workers=options.workers, persistent_workers=options.workers > 0)
    steps = options.epochs * len(loader) if options.steps is None else options.steps
    batches = itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)
    with profile("build"):
        model = network().to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    train(model, optimizer, batches, device)
    print(f"{steps} steps on {device}: {evaluate(model, *held_out, device):.1%} of held-out digits are right")


if __name__ == "__main__":
    main()
