"""A model's plain form, and the file that holds it: built-in values and tensors, which load without running code."""

import hashlib
import io
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.encoding import Encoding
from tnlearn.estimators.data.features import Features
from tnlearn.estimators.data.losses import LOSSES, Loss
from tnlearn.estimators.data.scaling import Scaling
from tnlearn.estimators.data.split import Seen
from tnlearn.estimators.data.targets import Labels, Values
from tnlearn.estimators.formats import VERSION, check_version
from tnlearn.estimators.model.architecture import Architecture
from tnlearn.estimators.model.effects import Effect
from tnlearn.estimators.model.fitted import FittedModel, TrainingRecord
from tnlearn.estimators.model.portfolio import Member
from tnlearn.estimators.model.trend import Trend
from tnlearn.inputs.columns import Columns
from tnlearn.inputs.files import write_file

FORMAT = "tnlearn.mlp"


def plain(model: FittedModel, feature_names: Sequence[str] | None) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": VERSION,
        "architecture": asdict(model.architecture),
        "weights": model.weights(),
        "trend": model.trend and model.trend.plain(),
        "members": [(member.weight, member.score) for member in model.members],
        "columns": model.features.columns.plain(),
        "encoding": asdict(model.features.encoding),
        "scaling": asdict(model.features.scaling),
        "standardized": model.standardized,
        "targets": _plain_targets(model.targets),
        "loss": tuple(model.loss),
        "history": asdict(model.history) | {"seen": tuple(model.history.seen)},
        "effects": [(e.values.tolist(), e.curve.float(), e.variance) for e in model.effects or ()],
        "feature_names": None if feature_names is None else [str(name) for name in feature_names],
    }


def _plain_targets(targets: Values | Labels) -> dict[str, Any]:
    if isinstance(targets, Values):
        return asdict(targets)
    classes = targets.classes
    if classes.dtype.kind in "mM":
        classes = classes.astype(np.int64)
    elif classes.dtype.type is np.longdouble:  # Python has no such number
        classes = classes.astype(str)
    values = [str.__str__(value) if isinstance(value, str) else value for value in classes.tolist()]
    return {"classes": values, "dtype": targets.classes.dtype.str, "multilabel": targets.multilabel}


def from_plain(contents: dict[str, Any]) -> FittedModel:
    contents = _from_format_1(contents) if contents["version"] == 1 else contents
    architecture, fields = Architecture(**contents["architecture"]), contents["targets"]
    if "classes" in fields:
        targets: Values | Labels = Labels(
            np.array(fields["classes"], dtype=fields["dtype"]), fields["multilabel"]
        )
    else:
        targets = Values(Scaling(**fields["scaling"]), fields["flat"])
    features = Features(
        Columns.from_plain(contents["columns"]),
        Encoding(**contents["encoding"]),
        Scaling(**contents["scaling"]),
    )
    if {len(features.scaling.mean), len(features.encoding.sources)} != {architecture.sizes[0]}:
        raise ValueError("its scaling does not fit its layers")
    if targets.n_out != architecture.sizes[-1] or contents["loss"][0] not in LOSSES:
        raise ValueError("its targets or its loss do not fit its layers")
    each = list(zip(architecture.expressions, contents["members"], contents["weights"], strict=True))
    trend, effects = contents["trend"] and Trend(**contents["trend"]), contents["effects"]
    history = contents["history"]
    return FittedModel(
        architecture,
        [architecture.network(member, weights, trend) for member, (*_, weights) in enumerate(each)],
        [Member(expression, *numbers) for expression, numbers, _ in each],
        features,
        contents["standardized"],
        targets,
        Loss(*contents["loss"]),
        TrainingRecord(**history | {"seen": Seen(*history.get("seen", ()))}),
        [Effect(np.array(values), *rest) for values, *rest in effects] or None,
    )


def _from_format_1(contents: dict[str, Any]) -> dict[str, Any]:
    """Its columns were all numbers, it had no trend, and it listed each layer's weight and bias in turn."""
    features = Features.of_numbers(Scaling(**contents["scaling"]), contents["feature_names"])
    weights = [
        {f"layers.{i // 2}.{'bias' if i % 2 else 'weight'}": tensor for i, tensor in enumerate(tensors)}
        for tensors in contents["weights"]
    ]
    new = {"columns": features.columns.plain(), "encoding": asdict(features.encoding), "weights": weights}
    return {**contents, **new, "trend": None, "effects": []}


def _bytes(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        array = value.numpy()
        yield f"{array.dtype.name}{array.shape}".encode()
        yield array.astype(array.dtype.newbyteorder("<")).tobytes()
    elif isinstance(value, dict | list | tuple):
        yield b"%d(" % len(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _bytes(item)
    else:
        yield f"{value!a},".encode()


def digest(contents: dict[str, Any]) -> str:
    """A hash of the values themselves, so that it checks what was loaded and not only what was stored."""
    found = hashlib.sha256()
    for piece in _bytes({key: value for key, value in contents.items() if key != "digest"}):
        found.update(piece)
    return found.hexdigest()


def write(path: Path, contents: dict[str, Any]) -> None:
    torch.save({**contents, "digest": digest(contents)}, buffer := io.BytesIO())
    write_file(path, buffer.getvalue())


def _repacked(data: bytes) -> io.BytesIO:
    """A zip archive with the same entries, each checked by its CRC, under fresh headers.

    torch checks no CRC, and a flipped bit in a header can make it skip an entry and keep uninitialised memory.
    """
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(packed, "w") as new:
        for entry in old.infolist():
            new.writestr(entry.filename, old.read(entry))
    packed.seek(0)
    return packed


def read_contents(path: Path) -> Any:
    """What a file of tensors holds, on the CPU."""
    data = path.read_bytes()
    try:
        file = _repacked(data) if data.startswith(b"PK") else io.BytesIO(data)
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a decoder that is fed garbage can raise anything
        raise ValueError(f"{path} is not a tnlearn model file, or it is cut short or damaged") from error


def read(path: Path, contents: Any) -> tuple[FittedModel, list[str] | None]:
    """The model in the `contents` of a file, and the names of its features."""
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError(f"{path} is not a tnlearn model file; an estimator's save method writes one")
    check_version(path, contents.get("version"))
    try:
        if contents["version"] > 1 and contents["digest"] != digest(contents):
            raise ValueError("its digest is wrong")
        return from_plain(contents), contents["feature_names"]
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged tnlearn model file: {error!r}") from error
