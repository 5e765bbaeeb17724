"""Train a PyTorch model on random patches of a variable, read by a DataLoader's workers.

    python examples/patches.py                        # on a file that it makes
    python examples/patches.py era5.nc t2m --workers 8

The variable has the dimensions (time, y, x). A small convolution learns to predict a patch from
the same patch one step earlier. Each worker gets a copy of the open variable and reads whole
batches, so the file is never loaded and need not fit in memory.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import slabio


class Patches(torch.utils.data.Dataset):
    """Square patches of two consecutive steps. A sample's number decides where it lies."""

    def __init__(self, variable, size, count, seed=0):
        self.variable, self.size, self.count, self.seed = variable, size, count, seed

    def __len__(self):
        return self.count

    def selection(self, number):
        extent = np.array([2, self.size, self.size])
        corner = np.random.default_rng([self.seed, number]).integers(
            self.variable.shape - extent, endpoint=True
        )
        return tuple(map(slice, corner.tolist(), (corner + extent).tolist()))

    def __getitem__(self, number):
        return self.variable[self.selection(number)]

    def __getitems__(self, numbers):
        """The DataLoader asks for a batch with this, and one call reads all of it."""
        return self.variable.read_many([self.selection(number) for number in numbers])


def loader(patches, workers, start_method=None):
    return torch.utils.data.DataLoader(
        patches,
        batch_size=32,
        num_workers=workers,
        collate_fn=torch.from_numpy,  # A batch comes stacked already.
        multiprocessing_context=start_method,
    )


def make_sample(path):
    """A pattern that drifts by one cell a step."""
    time, y, x = np.ogrid[:48, :128, :256]
    values = np.sin((x - time) / 2) * np.cos(y / 5) + np.sin((x - time + y) / 3)
    field = slabio.from_local(values, dims=("time", "y", "x"), comm=slabio.SELF)
    path.parent.mkdir(exist_ok=True)
    slabio.save(field, path, "field", dtype="f4", chunks=(2, 64, 64), compression="gzip")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("name", nargs="?", default="field")
    parser.add_argument("--size", type=int, default=24, help="the side of a patch, in cells")
    parser.add_argument("--samples", type=int, default=1024, help="patches in an epoch")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.path is None:
        make_sample(path := Path("out/patches.nc"))

    # On SELF the dataset belongs to this process alone, and can be sent to the workers.
    dataset = slabio.open(arguments.path or path, arguments.name, dtype="f4", comm=slabio.SELF)
    torch.manual_seed(0)
    model = torch.nn.Conv2d(1, 1, kernel_size=3)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(arguments.epochs):
        patches = Patches(dataset[arguments.name], arguments.size, arguments.samples, seed=epoch)
        losses = []
        for batch in loader(patches, arguments.workers):
            before, after = batch.nan_to_num().split(1, dim=1)
            loss = torch.nn.functional.mse_loss(model(before), after[..., 1:-1, 1:-1])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {np.mean(losses):.5f}")


if __name__ == "__main__":
    main()
