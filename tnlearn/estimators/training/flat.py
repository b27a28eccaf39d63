"""All members of an architecture as one batched model, over one flat buffer of weights."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.estimators.model.architecture import Architecture, Weights, layer_weights
from tnlearn.estimators.model.layers import Layer, batched_linear, through
from tnlearn.ops.network.op import whole
from tnlearn.runtime.router import forced_route


class FlatNetworks:
    """Lays the members' weights out as the rows of one (members, size) tensor, and runs them together.

    An optimiser then takes a few operations for the whole model, and a member that diverges spoils only
    its own row. A row has each layer's weight and bias in turn, and then any parameters that the terms learn.
    Where a member has fewer of those, or fewer terms in its first layer, it is padded with zeros.
    """

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.members = len(architecture.expressions)
        self.batched = self.members > 1
        self.firsts = [architecture.neurons(member)[0] for member in range(self.members)]
        self.later = architecture.neurons(0)[1:]
        self.activations = [module.forward for module in architecture.shared_activations]
        self.n_in = architecture.sizes[0]
        # A sum of terms is a plain product with their values, which no weight changes: `prepare` computes
        # them ahead, for many batches at once.
        self.expands = not any(neuron.has_products or neuron.learned for neuron in self.firsts)
        blocks = [max(neuron.blocks for neuron in self.firsts), *(neuron.blocks for neuron in self.later)]
        self.shapes: list[tuple[int, ...]] = []
        for k, n_in, n_out in zip(blocks, architecture.sizes, architecture.sizes[1:]):
            self.shapes += [(n_out, k * n_in), (n_out,)]
        self.inner_shapes = [architecture.inner_shapes(member) for member in range(self.members)]
        inner = max(sum(map(math.prod, shapes.values())) for shapes in self.inner_shapes)
        self.pieces = [*self.shapes, (inner,)] if inner else self.shapes
        self.size = sum(map(math.prod, self.pieces))
        self.prepared_width = self.members * self.shapes[0][1] if self.expands else self.n_in
        self.network = None if self.batched else architecture.compiled(0, prepared=self.expands)
        self.widest = max(self.prepared_width, self.members * max(architecture.sizes[1:]))

    def views(self, buffer: Tensor) -> list[Tensor]:
        """Each of `pieces` as a view of `buffer`. Several members add a first axis."""
        parts = buffer.split([math.prod(shape) for shape in self.pieces], 1)
        return [part.view((-1,) * self.batched + shape) for part, shape in zip(parts, self.pieces)]

    def _inner(self, views: Sequence[Tensor], member: int) -> list[dict[str, Tensor]]:
        """A member's learned parameters in each layer, as views."""
        layers: list[dict[str, Tensor]] = [{} for _ in self.shapes[::2]]
        if shapes := self.inner_shapes[member]:
            own, sizes = views[-1][member] if self.batched else views[-1], [*map(math.prod, shapes.values())]
            for ((layer, name), shape), part in zip(shapes.items(), own[: sum(sizes)].split(sizes)):
                layers[layer][name] = part.view(shape)
        return layers

    def unpack(self, buffer: Tensor, member: int) -> Weights:
        """A member's own weights, as views of `buffer`."""
        views = self.views(buffer)
        own = [view[member] if self.batched else view for view in views]
        own[0] = own[0][:, : self.firsts[member].blocks * self.n_in]
        weights: Weights = {}
        for layer, inner in enumerate(self._inner(views, member)):
            weights |= layer_weights(layer, own[2 * layer], own[2 * layer + 1], inner)
        return weights

    def pack(self, members: Sequence[Weights]) -> Tensor:
        buffer = torch.zeros((self.members, self.size), dtype=torch.float32)
        for member, weights in enumerate(members):
            for name, view in self.unpack(buffer, member).items():
                view.copy_(weights[name])
        return buffer

    def penalized(self) -> Tensor:
        """A buffer with 1 for each weight, and 0 for the biases and for what the terms learn."""
        buffer = torch.zeros((self.members, self.size), dtype=torch.float32)
        for view in self.views(buffer)[: len(self.shapes) : 2]:
            view.fill_(1)
        return buffer

    def clear_curves(self, buffer: Tensor, inputs: Tensor, learned: bool) -> None:
        """Zero the first layers' weights for the marked `inputs` in all terms but the first.

        With `learned`, also the parameters that those terms alone have.
        """
        for member, neuron in enumerate(self.firsts):
            if not neuron.has_products:
                own = self.unpack(buffer, member)
                own["layers.0.weight"].unflatten(1, (-1, self.n_in))[:, 1:, inputs] = 0
                for name in (set(neuron.learned) - set(neuron.parts[0].learned)) if learned else ():
                    own[f"layers.0.inner.{name}"][..., inputs] = 0

    def prepare(self, x: Tensor, out: Tensor) -> Tensor:
        """Fill `out`, zeros of (rows, prepared_width), with each member's terms of `x`, which is (rows, in)."""
        for neuron, terms in zip(self.firsts, self.by_member(out)):
            terms[:, : neuron.blocks * self.n_in] = neuron.expand(x)
        return out

    def forward(self, prepared: Tensor, views: Sequence[Tensor]) -> Tensor:
        """The outputs: (members, rows, out), without the first axis for one member.

        Members whose terms learn may each have rows of their own, as (members, rows, in).
        """
        weights, biases, inner = views[::2], views[1::2], self._inner(views, 0)
        if self.network:
            tensors: list[Tensor | None] = [prepared]
            for (_, basis), weight, bias, own in zip(self.network.layers, weights, biases, inner):
                tensors += [weight, bias, basis.join_learned(list(own.values()))]
            if (outputs := whole(self.network, forced_route(), tensors)) is not None:
                return outputs
        later = map(Layer, self.activations, self.later, weights[1:], biases[1:], inner[1:])
        *_, outputs = through(later, self._first(prepared, views))
        return outputs

    def by_member(self, prepared: Tensor) -> Tensor:
        """Prepared terms as (members, rows, terms * in)."""
        return prepared.view(len(prepared), self.members, -1).transpose(0, 1)

    def _first(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        weight, bias = views[:2]
        if self.expands and self.batched:
            return batched_linear(self.by_member(x), weight, bias)
        if self.expands:
            return F.linear(x, weight, bias)
        if not self.batched:
            return self.firsts[0].linear(x, weight, bias, self._inner(views, 0)[0])
        outputs = []
        each = zip(self.firsts, x.expand(self.members, -1, -1), weight.unbind(), bias.unbind())
        for member, (neuron, rows, own_weight, own_bias) in enumerate(each):
            used = own_weight[:, : neuron.blocks * self.n_in]
            outputs.append(neuron.linear(rows, used, own_bias, self._inner(views, member)[0]))
        return torch.stack(outputs)
