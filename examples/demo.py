"""Search for a neuron, show its kernel, and train on real data beside a network of nn.Linear layers."""

import copy
import os
import re
import time
from importlib.util import find_spec

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

import tnlearn

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported


def train(label, neuron):
    model = tnlearn.MLPClassifier(neuron, max_iter=50, gpu=1 if GPU else None)
    copy.copy(model).set_params(max_iter=1).fit(X_train, y_train)  # imports and compiles are not training
    start = time.perf_counter()
    model.fit(X_train, y_train)
    print(
        f"   {label:<12} test accuracy {model.score(X_test, y_test):.3f}, {time.perf_counter() - start:.2f} s"
    )
    return model


def losses_of_three_steps(model, route):
    device = "cuda" if GPU else "cpu"
    network = copy.deepcopy(model.network_).to(device).requires_grad_()
    x = model.scaling_(torch.tensor(X_train[:128])).float().to(device)
    target = torch.tensor(y_train[:128, None]).float().to(device)
    optimizer, losses = torch.optim.SGD(network.parameters(), lr=0.002), []
    for _ in range(3):
        optimizer.zero_grad()
        with tnlearn.backend(route):
            loss = torch.nn.functional.binary_cross_entropy_with_logits(network(x), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"   {route:<12} losses", *(f"{value:.6f}" for value in losses))
    return torch.tensor(losses)


X_train, X_test, y_train, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=1)

print("1. Searching for a neuron on scikit-learn's breast cancer data")
formula = tnlearn.VecSymRegressor().fit(scale(X_train), y_train).neuron
neuron = tnlearn.compile(formula)
print(f"   found {formula}\n   terms {neuron.terms}\n")

print("2. Its forward kernel, from tnlearn.compile(...).source\n")
print(re.search(r"(?s)def linear_forward.*?\n\n", neuron.source)[0])

print(
    "3. Training",
    f"through the Triton kernels on {torch.cuda.get_device_name()}" if GPU else "on the torch route (no GPU)",
)
trained = train("task-based", neuron)
train("nn.Linear", "x")

if find_spec("triton"):
    print(
        "\n4. Three more steps through the fused kernels,", "on the GPU" if GPU else "in Triton's interpreter"
    )
    torch.testing.assert_close(
        losses_of_three_steps(trained, "fused"), losses_of_three_steps(trained, "torch")
    )
    print("   The two routes agree.")
else:
    print("\n4. The fused kernels did not run: Triton is for Linux only.")
