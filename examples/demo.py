"""Learn a real terrain with task-based neurons and with plain ones, and compare the two.

The heights are those around the Jacksboro fault, from Matplotlib's sample data.
"""

import re
import statistics
import time
from itertools import pairwise
from pathlib import Path

import torch
from matplotlib.cbook import get_sample_data
from matplotlib.figure import Figure
from torch import nn

import tnlearn

NEURON = "x + fourier(pi*x, 16)"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEEDS, STEPS, BATCH = 3, 1000, 512
PICTURE = Path("results/demo.png")


def task_based():
    """The first layer has the neuron. The other two are plain."""
    return tnlearn.TNMLP((2, 32, 32, 1), "relu", [NEURON, "x", "x"])


def plain():
    """Wider, so that it has as many parameters."""
    first, second, last = (nn.Linear(*sizes) for sizes in pairwise((2, 55, 55, 1)))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)


def train(network, places, heights, steps=STEPS):
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=steps)
    for rows in torch.randint(len(places), (steps, BATCH), device=DEVICE):
        optimizer.zero_grad()
        nn.functional.mse_loss(network(places[rows]), heights[rows]).backward()
        optimizer.step()
        schedule.step()


metres = torch.tensor(get_sample_data("jacksboro_fault_dem.npz")["elevation"], dtype=torch.float32)
places = torch.cartesian_prod(*(torch.linspace(-1, 1, size) for size in metres.shape)).to(DEVICE)
heights = ((metres - metres.mean()) / metres.std()).view(-1, 1).to(DEVICE)

print(f"1. The neuron {NEURON!r} compiles to this forward kernel for a GPU:\n")
print(re.search(r"(?s)def linear_forward.*?\n\n", tnlearn.compile(NEURON).source)[0])

print(
    f"2. Predicting height from position on {DEVICE}: half of {len(places):,} points train, and half test.\n"
)
maps = {"The terrain": metres}
for name, make in [("task-based", task_based), ("nn.Linear", plain)]:
    train(make().to(DEVICE), places, heights, steps=10)  # the first call compiles
    errors, seconds = [], []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        seen, unseen = torch.randperm(len(places), device=DEVICE).chunk(2)
        network, start = make().to(DEVICE), time.perf_counter()
        train(network, places[seen], heights[seen])
        with torch.no_grad():
            predicted = network(places)
        errors.append((predicted - heights)[unseen].square().mean().sqrt().item() * metres.std().item())
        seconds.append(time.perf_counter() - start)
    size = sum(parameter.numel() for parameter in network.parameters())
    each = ", ".join(f"{error:.1f}" for error in errors)
    print(
        f"   {name:<10}  {size:,} parameters  test error by seed {each} m  {statistics.median(seconds):.2f} s"
    )
    maps[f"{name}: {errors[-1]:.0f} m of error"] = (
        predicted.view_as(metres).cpu() * metres.std() + metres.mean()
    )

figure = Figure(figsize=(10, 3.1), layout="constrained")
for axes, (title, image) in zip(figure.subplots(1, 3), maps.items()):
    shown = axes.imshow(image, cmap="cividis", vmin=metres.min(), vmax=metres.max())
    axes.set(title=title, xticks=[], yticks=[])
figure.colorbar(shown, ax=figure.axes, label="height, m")
PICTURE.parent.mkdir(exist_ok=True)
figure.savefig(PICTURE, dpi=100)
print(f"\n3. The three maps are in {PICTURE}.")
