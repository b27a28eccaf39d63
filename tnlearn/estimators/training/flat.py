"""All members of an architecture as one batched model, over one flat buffer of weights."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.estimators.model.architecture import Architecture, Weights


def _batched_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


class FlatNetworks:
    """Lays the members' weights out as the rows of one (members, size) tensor, and runs them together.

    An optimiser then takes a few operations for the whole model, and a member that diverges spoils only
    its own row. First layers with fewer terms than the widest are padded with zeros.
    """

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.members = len(architecture.expressions)
        self.batched = self.members > 1
        self.firsts = [architecture.neurons(member)[0] for member in range(self.members)]
        self.later = architecture.neurons(0)[1:]
        self.activations = [module.forward for module in architecture.activation_modules()]
        self.n_in = architecture.sizes[0]
        # A sum of terms is a plain product with their values, which no weight changes: `prepare` computes
        # them ahead, for many batches at once.
        self.expands = not any(neuron.has_products for neuron in self.firsts)
        blocks = [max(neuron.blocks for neuron in self.firsts), *(neuron.blocks for neuron in self.later)]
        self.shapes: list[tuple[int, ...]] = []
        for k, n_in, n_out in zip(blocks, architecture.sizes, architecture.sizes[1:]):
            self.shapes += [(n_out, k * n_in), (n_out,)]
        self.size = sum(torch.Size(shape).numel() for shape in self.shapes)
        self.prepared_width = self.members * self.shapes[0][1] if self.expands else self.n_in
        self.widest = max(self.prepared_width, self.members * max(architecture.sizes[1:]))

    def views(self, buffer: Tensor) -> list[Tensor]:
        """Each layer's weight and bias as views of `buffer`. Several members add a first axis."""
        pieces = buffer.split([torch.Size(shape).numel() for shape in self.shapes], 1)
        return [piece.view((-1,) * self.batched + shape) for piece, shape in zip(pieces, self.shapes)]

    def unpack(self, buffer: Tensor, member: int) -> Weights:
        """A member's own weights, as views of `buffer`."""
        weights = [view[member] if self.batched else view for view in self.views(buffer)]
        weights[0] = weights[0][:, : self.firsts[member].blocks * self.n_in]
        return weights

    def pack(self, members: Sequence[Weights]) -> Tensor:
        buffer = members[0][0].new_zeros((self.members, self.size))
        for member, weights in enumerate(members):
            for view, tensor in zip(self.unpack(buffer, member), weights, strict=True):
                view.copy_(tensor)
        return buffer

    def prepare(self, x: Tensor, out: Tensor) -> Tensor:
        """Fill `out`, zeros of (rows, prepared_width), with each member's terms of `x`, which is (rows, in)."""
        for neuron, terms in zip(self.firsts, self.by_member(out)):
            terms[:, : neuron.blocks * self.n_in] = neuron.expand(x)
        return out

    def forward(self, prepared: Tensor, views: Sequence[Tensor]) -> Tensor:
        """The outputs: (members, rows, out), without the first axis for one member."""
        hidden = self._first(prepared, views[0], views[1])
        for activation, neuron, weight, bias in zip(self.activations, self.later, views[2::2], views[3::2]):
            hidden = activation(hidden)
            hidden = (
                _batched_linear(hidden, weight, bias) if self.batched else neuron.linear(hidden, weight, bias)
            )
        return hidden

    def by_member(self, prepared: Tensor) -> Tensor:
        """Prepared terms as (members, rows, terms * in)."""
        return prepared.view(len(prepared), self.members, -1).transpose(0, 1)

    def _first(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if not self.batched:
            return F.linear(x, weight, bias) if self.expands else self.firsts[0].linear(x, weight, bias)
        if self.expands:
            return _batched_linear(self.by_member(x), weight, bias)
        own = zip(self.firsts, weight.unbind(), bias.unbind())
        return torch.stack([neuron.linear(x, w[:, : neuron.blocks * self.n_in], b) for neuron, w, b in own])
