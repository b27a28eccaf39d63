"""What every task-based layer has: a neuron, and a state dict that records its terms."""

from typing import Any, NoReturn, Self

import torch
from torch import nn

from tnlearn.neuron import CompiledNeuron, compile


class TaskModule(nn.Module):
    """Any of our layers or models."""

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
        return self.neuron.expression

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
        # A tensor's version counts the writes to it.
        written = [p for p in parameters if p._version or getattr(p, "_is_hf_initialized", False)]
        if len(written) < len(parameters):
            values = [parameter.clone() for parameter in written]
            self.reset_parameters()
            for parameter, value in zip(written, values):
                parameter.copy_(value)
