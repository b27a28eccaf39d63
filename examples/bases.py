"""Draws the pictures of docs/bases.md: the curves of a spline network, and a photograph that a SIREN has fitted."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_image

import tnlearn

PICTURES = Path(__file__).parent.parent / "docs" / "pictures"


def train_with_lbfgs(model, x, y):
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=200, history_size=50, line_search_fn="strong_wolfe"
    )

    def loss():
        optimizer.zero_grad()
        value = F.mse_loss(model(x), y).log()
        value.backward()
        return value

    optimizer.step(loss)


def draw_splines():
    x = torch.rand(1000, 2) * 2 - 1
    y = torch.exp(torch.sin(torch.pi * x[:, :1]) + x[:, 1:] ** 2)
    model = tnlearn.TNMLP((2, 5, 1), "identity", ["bspline(x, 5)", "bspline(x, 5, lo=-5, hi=5)"])
    train_with_lbfgs(model, x, y)
    first, second = model.layers
    model.layers[0] = tnlearn.refit(first, "bspline(x, 10)", x)
    model.layers[1] = tnlearn.refit(second, "bspline(x, 10, lo=-5, hi=5)", first(x))
    train_with_lbfgs(model, x, y)
    tnlearn.plot(model, x).savefig(PICTURES / "splines.png", dpi=80)


def draw_siren(side=96):
    photo = torch.tensor(load_sample_image("flower.jpg")[20:404, 120:504]).permute(2, 0, 1) / 255
    pixels = F.adaptive_avg_pool2d(photo, side).flatten(1).T
    places = torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * 2)
    siren = tnlearn.init.siren_(tnlearn.TNMLP((2, 96, 96, 96, 3), "identity", ["x", *["sin(30*x)"] * 3]))
    optimizer = torch.optim.Adam(siren.parameters(), 5e-4)
    for batch in torch.randint(len(places), (400, 2048)):
        optimizer.zero_grad()
        F.mse_loss(siren(places[batch]), pixels[batch]).backward()
        optimizer.step()
    fitted = siren(places).detach().clamp(0, 1)
    decibels = -10 * F.mse_loss(fitted, pixels).log10()
    figure, axes = plt.subplots(1, 2, figsize=(5, 2.8), layout="constrained")
    for ax, image, title in zip(axes, (pixels, fitted), ("photograph", f"SIREN, {decibels:.0f} dB")):
        ax.imshow(image.reshape(side, side, 3), interpolation="nearest")
        ax.set_title(title)
        ax.set_axis_off()
    figure.savefig(PICTURES / "siren.png", dpi=80)


if __name__ == "__main__":
    torch.manual_seed(0)
    draw_splines()
    draw_siren()
