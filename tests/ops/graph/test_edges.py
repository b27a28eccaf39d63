"""Rows between nodes and edges, against products with the graph's incidence matrices."""

import pytest
import torch
import torch.nn.functional as F

import tnlearn
from tests.support import DEVICE, assert_near, assert_same_function, guarded_launches
from tnlearn.ops.graph import edges
from tnlearn.runtime.gpus import GPUS
from tnlearn.runtime.offline.resources import Recorder, compile_launches

NODES = 7


@pytest.fixture(params=["fused", "torch"])
def route(request):
    with tnlearn.backend(request.param):
        yield request.param


@pytest.mark.parametrize(("count", "size", "width"), [(2, 150, 20), (1, 5, 1100), (2, 1, 1), (2, 0, 3)])
def test_gather_and_scatter(route, count, size, width):
    ends = torch.randint(NODES, (count, size), device=DEVICE)
    meets = F.one_hot(ends.cpu(), NODES).double()
    with guarded_launches() as launched:
        assert_same_function(
            lambda table: edges.gather(table, ends),
            lambda table: torch.einsum("jen,njw->ew", meets, table.unflatten(1, (count, width))),
            [torch.randn(count * width, NODES, device=DEVICE).T],
        )
        assert_same_function(
            lambda values: edges.scatter(values, ends, NODES),
            lambda values: torch.einsum("jen,ew->njw", meets, values).flatten(1),
            [torch.randn(size, width, device=DEVICE)],
        )
    assert launched == ["gather_ends"] * (2 if route == "fused" else 0)


def test_second_and_batched_derivatives(route):
    ends = torch.randint(3, (2, 4), device=DEVICE)
    table = torch.randn(3, 4, dtype=torch.float64, device=DEVICE, requires_grad=True)

    def function(table):
        return edges.scatter(edges.gather(table, ends).sin(), ends[1:], 3)

    assert torch.autograd.gradcheck(function, table, check_batched_grad=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, table, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["auto", "fused"])
def test_a_large_graph_takes_the_kernel_only_when_forced(route):
    ends, table = torch.randint(1000, (2, 300_000), device=DEVICE), torch.randn(1000, 48, device=DEVICE)
    with tnlearn.backend(route), guarded_launches() as launched:
        assert_near(edges.gather(table, ends), table[ends[0], :24] + table[ends[1], 24:])
    assert launched == ["gather_ends"] * (route == "fused")


def test_a_gradient_with_no_memory(route):
    ends, values = (
        torch.randint(3, (1, 4), device=DEVICE),
        torch.randn(4, 2, device=DEVICE, requires_grad=True),
    )
    edges.scatter(values, ends, 3).sgn().sum().backward()
    assert values.grad.tolist() == [[0, 0]] * 4


@pytest.mark.offline
def test_offline_compiles():
    recorders = [Recorder(edges.Edges(), GPUS[name]) for name in ("sm_80", "sm_90")]
    for recorder in recorders:
        edges.launch(recorder, torch.empty(9, 64, device="meta"), torch.empty(2, 99, device="meta").long())
    for kernel in compile_launches([launch for recorder in recorders for launch in recorder.launches]):
        assert not kernel.spills and "ld.global.v4" in kernel.ptx
