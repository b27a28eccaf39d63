"""What every task-based layer has: a neuron, and a state dict that records its terms."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from tnlearn.errors import ExpressionError
from tnlearn.modules.starts import Weight, assign_
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.runtime.private_torch import was_written


def learned_parameters(neuron: CompiledNeuron, features: int, **factory: Any) -> nn.ParameterDict:
    """The parameters inside the terms of `neuron`, at their starting values. `factory` is device and dtype."""
    limits = torch.finfo(factory.get("dtype") or torch.get_default_dtype())
    for learned in neuron.description.learned:
        start = max(learned.starts, key=abs)
        if start and not limits.smallest_normal * limits.eps <= abs(start) <= limits.max:
            raise ExpressionError(f"'{learned.name}' starts at {start:g}, which {limits.dtype} cannot hold")
    parameters = nn.ParameterDict()
    for name, value in neuron.starting_values(features, **factory).items():
        if hasattr(parameters, name):
            raise ExpressionError(
                f"a learned parameter cannot be called '{name}', which torch's modules use; give it another name"
            )
        parameters[name] = nn.Parameter(value)
    return parameters


def restart_learned(neuron: CompiledNeuron, parameters: Any) -> None:
    """Put what `learned_parameters` gave back at its starting values."""
    for name, parameter in parameters.items():
        starts = neuron.starting_values(parameter.shape[-1], parameter.device, parameter.dtype)
        assign_(parameter, starts[name])


class TaskModule(nn.Module):
    """Any of our layers or models."""

    def route(self, x: Tensor) -> str:
        """The name of the route that a call on `x` would take, under the current `tnlearn.backend` and autocast.

        A model of several layers answers for its first task-based one.

        >>> from tnlearn import TNLinear, backend
        >>> with backend("torch"):
        ...     TNLinear(4, 2, "x + sin(x)").route(torch.randn(8, 4))
        'torch'
        """
        first = next((layer for layer in self.modules() if isinstance(layer, NeuronModule)), None)
        return "torch" if first is None else first.route(x)

    @property
    def whole(self) -> Self:
        """The module itself. A graph of `torch.fx` calls it by this name, if it is the root of the trace."""
        return self

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            f"torch.jit.script cannot compile {type(self).__name__}; use torch.export or torch.compile"
        )


class NeuronModule(TaskModule):
    """A module whose own weights are laid out by `neuron`. List it before a `torch.nn` twin among the bases."""

    neuron: CompiledNeuron
    reset_parameters: Any

    @property
    def symbolic_expression(self) -> str:
        """The layer's expression, in its standard form."""
        return self.neuron.expression

    @property
    def inner(self) -> Any:
        """The parameters that the terms learn, by name: a `ParameterDict`, or an empty dict if there are none."""
        return self._modules.get("inner", {})

    def _add_inner(self, features: int, **factory: Any) -> None:
        if self.neuron.learned:
            self._modules["inner"] = learned_parameters(self.neuron, features, **factory)

    def route(self, x: Tensor) -> str:
        raise NotImplementedError

    def _weights_with_terms(self) -> list[Weight]:
        """The layer's own weights that have a block for each term."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # In the metadata, so that the keys stay those of the torch.nn twin.
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["terms"] = self.neuron.expression

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        saved = metadata.get("terms")
        if saved is None or compile(saved).description == self.neuron.description:
            super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        elif any(key.startswith(prefix) for key in state_dict):
            errors = rest[-1]
            errors.append(
                f"the weights of {prefix[:-1] or 'this layer'} were saved for the terms '{saved}', "
                f"but the layer has '{self.neuron.expression}'"
            )

    @property
    def _is_hf_initialized(self) -> bool:
        """Hugging Face's `from_pretrained` reads this just before it starts a module's missing parameters.

        It allocates them empty, never calls `reset_parameters`, and fills only those of the classes that it
        knows. So they are started here; the model's own `_init_weights` comes next, and has the last word.
        """
        done = vars(self).get("_is_hf_initialized", False)
        if not done and nn.init.uniform_.__module__.startswith("transformers"):  # it patches them meanwhile
            self._start_unwritten_parameters()
        return done

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        vars(self)["_is_hf_initialized"] = done

    @torch.no_grad()
    def _start_unwritten_parameters(self) -> None:
        parameters = list(self.parameters())
        written = [p for p in parameters if was_written(p) or getattr(p, "_is_hf_initialized", False)]
        if len(written) < len(parameters):
            values = [parameter.clone() for parameter in written]
            self.reset_parameters()
            for parameter, value in zip(written, values):
                parameter.copy_(value)
