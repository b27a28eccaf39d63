"""What every task-based layer has: a neuron, and a state dict that records its terms."""

from typing import Any

from torch import nn

from tnlearn.neuron import CompiledNeuron, compile


class NeuronModule(nn.Module):
    """A module whose own weights are laid out by `neuron`. List it before a `torch.nn` twin among the bases."""

    neuron: CompiledNeuron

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
        if saved is None or compile(saved).layout == self.neuron.layout:
            super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        elif any(key.startswith(prefix) for key in state_dict):
            errors = rest[-1]
            errors.append(
                f"the weights of {prefix[:-1] or 'this layer'} were saved for the terms '{saved}', "
                f"but the layer has '{self.neuron.expression}'"
            )
