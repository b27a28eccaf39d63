"""Every private call into torch's core, each with its reason. Check this file against each new release.

Most are plain second names: a layer makes these calls each time it runs, and torch.compile knows them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Function = TypeVar("Function", bound=Callable[..., Any])

# No public call says whether torch.func is transforming the caller.
in_torch_func = torch._C._are_functorch_transforms_active

# Nor whether make_fx(pre_dispatch=True) is tracing it. That mode is on no stack of the dispatcher's.
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch

# A tensor that outlived its torch.func transform has no address until it is unwrapped.
unwrap_if_dead = torch._C._functorch.unwrap_if_dead

# False for a sparse tensor, and for a gradient under is_grads_batched=True. Their data_ptr() raises.
has_storage = torch._C._has_storage

# The gradient of sgn(), for one, is a plain Tensor of zeros with no memory behind it.
is_zero_tensor = Tensor._is_zerotensor

# A check on a GPU's values that does not wait for the GPU, and that torch.compile traces.
assert_async = torch._assert_async

# The public twins build Python objects, which takes as long as a launch. A CPU build has neither.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def is_transforming() -> bool:
    """Whether torch.func or forward-mode AD is active. The public test of the latter is slow, and per tensor."""
    return in_torch_func() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a TorchDispatchMode is on, even one before dispatch. It must see a registered operator, not a launch."""
    return torch._C._len_torch_dispatch_stack() > 0 or _is_included(_PRE_DISPATCH)


def constant_when_traced(function: Function) -> Function:
    """Have torch.compile call `function`, whose arguments are constants, in place of tracing it.

    This is what torch.compiler.assume_constant_result does, without the second that importing Dynamo takes.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compiled(function: Function) -> Function:
    """Keep torch.compile out of `function` and all that it calls. torch.compiler.disable would import Dynamo.

    A compiled function that calls `backward()` would otherwise compile the backward passes of eager calls. It drops
    a variable after its last use, and so frees a tensor while a kernel still holds its address.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@constant_when_traced  # traced by torch 2.11, it is true under torch.compile too
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


def is_counting_flops() -> bool:
    """Whether a FlopCounterMode is active. Registering formulas instead would import Triton with tnlearn."""
    modes = _get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def has_global_hooks() -> bool:
    """Whether `register_module_forward_hook` or one like it is in force. No public call says so."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def registries_of(module: torch.nn.Module) -> list[dict[Any, Any]]:
    """The dicts that hold all that a forward pass depends on. Public calls take ten times as long to read them."""
    hooks = module._forward_pre_hooks, module._forward_hooks
    return [vars(module), module._parameters, module._buffers, module._modules, *hooks]


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """The hooks that run when `module` is called. No public call lists them."""
    kinds = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return [hook for kind in kinds for hook in kind.values()]


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether a hook runs on the tensor's gradient. No public call says so."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def was_written(tensor: Tensor) -> bool:
    """Whether an in-place operation has written to the tensor since it was made. Only its version tells."""
    return tensor._version > 0


def matcher_of(tensors: list[Tensor]) -> Callable[..., bool]:
    """A test that as many other tensors are of the same kinds, and that the same modes are on, such as autocast.

    It compares the class, dispatch keys, dtype, device, shape, strides and requires_grad of each in one call.
    Asking for each of these in Python would take a third of a small layer's forward pass.
    """
    firsts = {id(tensor): i for i, tensor in reversed(list(enumerate(tensors)))}
    if len(firsts) < len(tensors):  # torch's test refuses a tensor that comes twice, as a tied weight does
        places, distinct = [firsts[id(tensor)] for tensor in tensors], sorted(firsts.values())
        matches = matcher_of([tensors[i] for i in distinct])
        repeats = [(i, first) for i, first in enumerate(places) if i != first]
        return lambda *others: (
            all(others[i] is others[j] for i, j in repeats) and matches(*[others[i] for i in distinct])
        )
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def unchecked_apply(function: Any) -> Callable[..., Any]:
    """`apply` of an autograd.Function without its checks for torch.func, which cost a small layer microseconds."""
    return super(torch.autograd.Function, function).apply
