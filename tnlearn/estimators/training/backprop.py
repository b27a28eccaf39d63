"""The gradient of the default kind of network on a CPU, without autograd.

In a small network, recording and walking the graph costs as much as the arithmetic. A CUDA graph pays that
once, and every other kind of network is left to autograd.
"""

import torch
from torch import Tensor

from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.model.stabilizers import NARROW, NORM_EPSILON
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.runtime.router import allows_torch, forced_route

_relu_backward = torch.ops.aten.threshold_backward.grad_input
_RESIDUAL_LOSSES = (Loss("mse", "identity"), Loss("bce", "sigmoid"), Loss("crossentropy", "softmax"))


def applies(flat: FlatNetworks, loss: Loss) -> bool:
    """Whether the layers are sums of terms, normalised, under ReLU, and the loss's slope is its residual."""
    architecture = flat.architecture
    return (
        architecture.stabilize
        and not architecture.lifted
        and flat.expands
        and all(neuron.basis.is_elementary for neuron in flat.later)
        and set(architecture.activations) == {"relu"}
        and min(architecture.sizes[1:-1]) >= NARROW
        and loss in _RESIDUAL_LOSSES
        and allows_torch(forced_route())
    )


class Backprop:
    """Fills `gradient` from `weights`, both laid out by `flat`. It must run with gradients off.

    Activations are (width, rows), after any axis of members: layers are narrow and batches are long, so
    products and means then vectorise along the rows.
    """

    def __init__(self, flat: FlatNetworks, loss: Loss, weights: Tensor, gradient: Tensor) -> None:
        self.flat, self.loss = flat, loss
        self.slope = {"mse": 2, "bce": 1, "crossentropy": flat.shapes[-1][0]}[loss.name]
        # bmm runs as one call only into contiguous memory, so a portfolio's gradients are joined afterwards.
        views, slots = flat.views(weights), [slot.contiguous() for slot in flat.views(gradient)]
        self.gradient, self.pieces = gradient, [slot.view(flat.members, -1) for slot in slots]
        self.weights, self.transposed = views[::2], [view.mT for view in views[::2]]
        self.biases = [view.unsqueeze(-1) for view in views[1::2]]
        self.weight_slots, self.bias_slots = slots[::2], slots[1::2]
        # A product with one of these is the mean over a layer's width.
        means = [torch.full_like(bias, 1 / bias.shape[-2]).mT.contiguous() for bias in self.biases]
        bases = [None if neuron.basis.is_identity else neuron.basis for neuron in flat.later]
        # Each hidden layer keeps three buffers: a CPU takes longer to map new memory than to fill it.
        empty = weights.new_empty
        self.hidden = [(mean, basis, empty(0), empty(0), empty(0)) for mean, basis in zip(means, bases)]
        self.epsilon = weights.new_tensor(NORM_EPSILON)

    def __call__(self, x: Tensor, y: Tensor, factors: Tensor) -> Tensor:
        """Returns the loss of each output. Every batch must have the same number of rows."""
        batched = self.flat.batched
        affine, product = (torch.baddbmm, torch.bmm) if batched else (torch.addmm, torch.mm)
        x = self.flat.by_member(x) if batched else x
        terms, saved = x.mT, []
        for (mean, basis, z, active, spare), weight, bias in zip(self.hidden, self.weights, self.biases):
            affine(bias, weight, terms, out=z)
            z -= product(mean, z)
            inverse_std = affine(self.epsilon, mean, torch.mul(z, z, out=spare)).rsqrt_()
            torch.clamp_min(z.mul_(inverse_std), 0, out=active)
            terms = torch.cat(basis.torch.terms(active)) if basis else active
            saved.append((inverse_std, terms))

        outputs = affine(self.biases[-1], self.weights[-1], terms).mT
        grad = torch.sub(self.loss.predictions(outputs), y).mul_(factors * self.slope).mT
        for layer in range(len(saved), 0, -1):
            (mean, basis, z, active, spare), (inverse_std, terms) = self.hidden[layer - 1], saved[layer - 1]
            product(grad, terms.mT, out=self.weight_slots[layer])
            torch.sum(grad, -1, out=self.bias_slots[layer])
            grad = product(self.transposed[layer], grad, out=None if basis else spare)
            if basis:
                grad = basis.torch.backward(active, *grad.chunk(basis.size))
            grad = _relu_backward(grad, active, 0, grad_input=spare)
            along = product(mean, active.mul_(grad))
            grad.sub_(product(mean, grad)).addcmul_(z, along, value=-1).mul_(inverse_std)
        product(grad, x, out=self.weight_slots[0])
        torch.sum(grad, -1, out=self.bias_slots[0])
        if batched:
            torch.cat(self.pieces, 1, out=self.gradient)
        return self.loss.elements(outputs, y)
