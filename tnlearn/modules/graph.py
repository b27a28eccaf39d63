"""Message passing on a graph, with task-based networks for the messages and the update."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from tnlearn.errors import InputError
from tnlearn.modules.base import TaskModule
from tnlearn.modules.linear import TNLinear
from tnlearn.modules.mlp import TNMLP, Activation
from tnlearn.modules.tracing import fx_call, plain_forward
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.ops.graph.edges import gather, scatter, sum_at
from tnlearn.ops.op import cast, widen
from tnlearn.runtime.private_torch import assert_async

AGGREGATIONS = ("sum", "mean", "max", "attention")
_FEW_VALUES = 1 << 15  # on a CPU, so many more values of states cost less than splitting a layer in two


class TNMessagePassing(TaskModule):
    """One round of messages, from states of (nodes, dim_node) to (nodes, dim_out).

    An edge carries `message_mlp([h_sender, h_receiver])`. A node aggregates what it receives, which is zero
    if no edge leads to it, and becomes `update_mlp([h, aggregate])`. With "attention" the aggregate is a mean,
    weighted by the softmax of `score_mlp([h_sender, h_receiver])` over the node's incoming edges.

    Args:
        dim_node, dim_out: the features of a node, before and after.
        dim_hidden: the features of a message, and the hidden width of each of the networks.
        activation: that of the networks: a name, a function or a module, as in `TNMLP`.
        aggregation: "sum", "mean", "max" or "attention".
        symbolic_expression: the terms of every layer, as text such as "x + sin(x)" or as a `CompiledNeuron`.
        device, dtype: those of the parameters.

    >>> layer = TNMessagePassing(4, 16, 2, aggregation="mean", symbolic_expression="x + sin(x)")
    >>> layer(torch.randn(3, 4), torch.tensor([[0, 1, 1], [1, 0, 2]])).shape
    torch.Size([3, 2])
    """

    def __init__(
        self,
        dim_node: int,
        dim_hidden: int,
        dim_out: int,
        activation: Activation = "relu",
        aggregation: str = "sum",
        symbolic_expression: str | CompiledNeuron = "x",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if aggregation not in AGGREGATIONS:
            raise ValueError(f"unknown aggregation {aggregation!r}; choose from {', '.join(AGGREGATIONS)}")
        neuron = compile(symbolic_expression)

        def mlp(n_in: int, n_out: int) -> TNMLP:
            return TNMLP((n_in, dim_hidden, n_out), activation, neuron, device=device, dtype=dtype)

        self.dim_node, self.dim_hidden, self.dim_out = dim_node, dim_hidden, dim_out
        self.aggregation, self.symbolic_expression = aggregation, neuron.expression
        self.message_mlp = mlp(2 * dim_node, dim_hidden)
        self.update_mlp = mlp(dim_node + dim_hidden, dim_out)
        self.score_mlp = mlp(2 * dim_node, 1) if aggregation == "attention" else None

    def forward(self, h: Tensor, edge_index: Tensor) -> Tensor:
        """The nodes' new states, (nodes, dim_out).

        Args:
            h: the nodes' states, (nodes, dim_node).
            edge_index: (2, edges), with the senders in row 0 and the receivers in row 1. For a link both ways,
                give two edges.
        """
        if isinstance(h, Proxy):
            return fx_call(self, h, edge_index)
        if h.dim() != 2 or h.shape[1] != self.dim_node:
            raise InputError(f"the states must be (nodes, {self.dim_node}), not {tuple(h.shape)}")
        nodes = h.shape[0]
        ends = _ends(edge_index, h)
        receivers = ends[1]
        # Sums are in float32 at least: bfloat16 cannot count past 256.
        messages = widen(_on_edges(self.message_mlp, h, ends))
        if self.score_mlp is not None:
            scores = widen(_on_edges(self.score_mlp, h, ends))
            messages = messages * _softmax(scores, receivers, nodes)
        if self.aggregation == "max":
            received = _max(messages, receivers, nodes)
        else:
            received = scatter(messages, ends[1:], nodes)
        if self.aggregation == "mean":
            degrees = sum_at(torch.ones_like(receivers), receivers, nodes)
            received = received / degrees.clamp_min(1)[:, None]
        return self.update_mlp(torch.cat([h, cast(received, h.dtype)], 1))

    def route(self, x: Tensor) -> str:
        """The route of the update network's first layer, for the states `x`."""
        return self.update_mlp.route(F.pad(x, (0, self.dim_hidden)))

    def extra_repr(self) -> str:
        return f"aggregation={self.aggregation!r}"


def _ends(edge_index: Tensor, h: Tensor) -> Tensor:
    """The senders above the receivers, once they are known to be nodes."""
    if not isinstance(edge_index, Tensor):
        raise TypeError(f"edge_index must be a tensor of (2, edges), not {type(edge_index).__name__}")
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise InputError(
            f"edge_index must be (2, edges), senders above receivers, not {tuple(edge_index.shape)}"
        )
    if edge_index.is_floating_point() or edge_index.is_complex() or edge_index.dtype == torch.bool:
        raise InputError(f"edge_index must hold integers, not {edge_index.dtype}")
    if edge_index.device != h.device:
        raise InputError(f"edge_index is on {edge_index.device}, but the states are on {h.device}")
    edge_index = edge_index.long().contiguous()
    if edge_index.numel() and not h.is_meta:
        low, high = edge_index.aminmax()
        if torch.compiler.is_compiling() or (h.is_cuda and torch.cuda.is_current_stream_capturing()):
            # The host cannot look at the values here.
            assert_async((low >= 0) & (high < h.shape[0]), "edge_index holds an index out of range")
        else:
            for end in torch.stack([low, high]).tolist():
                if not 0 <= end < h.shape[0]:
                    raise InputError(f"edge_index holds {end}, which is out of range for {h.shape[0]} nodes")
    return edge_index


def _on_edges(mlp: TNMLP, h: Tensor, ends: Tensor) -> Tensor:
    """`mlp([h_sender, h_receiver])` for each edge.

    The first layer is a sum over features, so it is the sender's share plus the receiver's. Each node is then
    expanded and projected once, and an edge only adds two rows.
    """
    if _has_few_edges(h, ends) or not _can_split(mlp):
        pairs = widen(h).index_select(0, ends.T.flatten())  # widened for the sums of its gradient
        return mlp(cast(pairs, h.dtype).view(-1, 2 * h.shape[1]))
    first: Any = mlp.layers[0]
    neuron, bias = first.neuron, first.bias
    weight = first.weight.unflatten(1, (neuron.blocks, 2, -1)).permute(2, 0, 1, 3).reshape(2 * len(bias), -1)
    if neuron.learned:  # the two ends have terms of their own
        halves = [{name: p.chunk(2, -1)[end] for name, p in first.inner.items()} for end in range(2)]
        sent, own = weight.chunk(2)
        shares = torch.cat(
            [neuron.linear(h, sent, None, halves[0]), neuron.linear(h, own, bias, halves[1])], 1
        )
    else:
        shares = neuron.linear(h, weight, F.pad(bias, (len(bias), 0)))
    return mlp.layers[1](mlp.activations[0](cast(gather(widen(shares), ends), shares.dtype)))


def _has_few_edges(h: Tensor, ends: Tensor) -> bool:
    if not h.is_cpu or torch.compiler.is_compiling():
        return False
    return (ends.shape[1] - h.shape[0]) * h.shape[1] < _FEW_VALUES


def _can_split(mlp: Any) -> bool:
    """Pruning, FSDP and LoRA need the modules to be called, and a product of projections mixes the two ends."""
    if plain_forward(mlp) is not TNMLP.forward:
        return False
    first = mlp.layers[0]
    return plain_forward(first) is TNLinear.forward and not first.neuron.has_products


def _max(values: Tensor, receivers: Tensor, nodes: int) -> Tensor:
    # From -inf, since torch would give a start of zero a share of the gradient of a maximum of zero.
    largest = values.new_full((nodes, values.shape[1]), -math.inf)
    largest = largest.scatter_reduce(0, receivers[:, None].expand_as(values), values, "amax")
    return largest.masked_fill(largest == -math.inf, 0)


def _softmax(scores: Tensor, receivers: Tensor, nodes: int) -> Tensor:
    """The softmax of (edges, 1) over the edges that share a receiver."""
    weights = (scores - _max(scores.detach(), receivers, nodes).index_select(0, receivers)).exp()
    return weights / sum_at(weights, receivers, nodes).index_select(0, receivers)
