"""The model in an MLP file of tnlearn 0.2, which holds weights alone: the parameters supply the rest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from tnlearn.estimators import options
from tnlearn.estimators.data.features import Features
from tnlearn.estimators.data.losses import LOSSES, Loss
from tnlearn.estimators.data.scaling import Scaling
from tnlearn.estimators.data.targets import Labels, Values
from tnlearn.estimators.model.fitted import FittedModel, TrainingRecord
from tnlearn.estimators.model.portfolio import Member
from tnlearn.inputs.parameters import choice, read_seed
from tnlearn.modules.importer.mlp import has_plain_head, import_mlp


def imported_model(state: Mapping[str, Tensor], params: Mapping[str, Any]) -> FittedModel:
    """It scales nothing and stabilises nothing, as tnlearn 0.2 did not. A classifier's classes are numbers."""
    neurons = params["neurons"]
    expression = neurons.get_neuron() if hasattr(neurons, "get_neuron") else neurons
    if not isinstance(expression, str) or options.read_recipe(expression):
        raise ValueError(
            f"to load a file of tnlearn 0.2, neurons must be its one expression, not {neurons!r}"
        )
    old = import_mlp(state, expression)
    weights, (n_in, *hidden, n_out) = dict(old.state_dict()), old.layer_sizes
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise ValueError("the weights in this file of tnlearn 0.2 are not finite: its training had diverged")
    targets: Values | Labels
    if has_plain_head(state):
        name = choice("loss_function", params["loss_function"] or "mse", LOSSES)
        targets = Values(Scaling.none(n_out), n_out == 1)
        loss = Loss("l1" if name == "l1" else "mse", "identity")
    elif n_out > 2:
        targets, loss = Labels(np.arange(n_out), False), Loss("crossentropy", "softmax")
    elif n_out == 2:  # one logit stands for the two
        targets, loss = Labels(np.arange(2), False), Loss("bce", "sigmoid")
        weights |= {name: weights[name][1:] - weights[name][:1] for name in list(weights)[-2:]}
    else:
        raise ValueError("this classifier of tnlearn 0.2 has one class")
    described = {**params, "neurons": expression, "layers_list": hidden, "stabilize": False}
    architecture = options.read_architecture(described, n_in, targets.n_out)
    architecture = replace(architecture, neuron_in_head=isinstance(targets, Labels))
    if architecture.neurons(0) != [layer.neuron for layer in old.layers]:
        raise ValueError("this file of tnlearn 0.2 holds plain linear layers; load it with neurons='x'")
    return FittedModel(
        architecture,
        [architecture.network(0, weights)],
        [Member(architecture.expressions[0], 1.0, np.nan)],
        Features.of_numbers(Scaling.none(n_in), None),
        False,
        targets,
        loss,
        TrainingRecord(read_seed(params["random_state"]), [], [], 0, None),
    )
