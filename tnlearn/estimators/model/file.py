"""Model files: plain numbers, strings and tensors, which `torch.load` reads without running any code."""

import os
import uuid
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tnlearn.estimators.data.scaling import Scaling
from tnlearn.estimators.data.targets import LOSSES, Labels, Loss, Values
from tnlearn.estimators.model.architecture import Architecture
from tnlearn.estimators.model.fitted import FittedModel, TrainingRecord
from tnlearn.estimators.model.portfolio import Member

FORMAT, VERSION = "tnlearn.mlp", 1


def write(path: Path, model: FittedModel, feature_names: np.ndarray | None) -> None:
    """Replace `path` in one step, so that a failure leaves the old file whole."""
    contents = {
        "format": FORMAT,
        "version": VERSION,
        "architecture": asdict(model.architecture),
        "weights": model.weights(),
        "members": [(member.weight, member.score) for member in model.members],
        "scaling": asdict(model.scaling),
        "standardized": model.standardized,
        "targets": _target_fields(model.targets),
        "loss": tuple(model.loss),
        "history": asdict(model.history),
        "feature_names": None if feature_names is None else [str(name) for name in feature_names],
    }
    path = path.resolve()  # write through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode & 0o777)
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _target_fields(targets: Values | Labels) -> dict[str, Any]:
    if isinstance(targets, Values):
        return asdict(targets)
    classes = targets.classes
    values = (classes.astype(np.int64) if classes.dtype.kind in "mM" else classes).tolist()
    values = [str.__str__(value) if isinstance(value, str) else value for value in values]  # no subclasses
    return {"classes": values, "dtype": classes.dtype.str, "multilabel": targets.multilabel}


def read_contents(path: Path) -> Any:
    """What a file of tensors holds, on the CPU."""
    with path.open("rb") as file:
        try:
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch skips the checksums
                raise zipfile.BadZipFile("a checksum is wrong")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a decoder that is fed garbage can raise anything
            raise ValueError(f"{path} is not a tnlearn model file, or it is cut short or damaged") from error


def read(path: Path, contents: Any) -> tuple[FittedModel, list[str] | None]:
    """The model in the `contents` of a file, and the names of its features."""
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError(f"{path} is not a tnlearn model file; an estimator's save method writes one")
    if (version := contents.get("version")) != VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, and this tnlearn reads {VERSION}; upgrade it"
        )
    try:
        return _model(contents), contents["feature_names"]
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged tnlearn model file: {error!r}") from error


def _model(contents: dict[str, Any]) -> FittedModel:
    architecture, fields = Architecture(**contents["architecture"]), contents["targets"]
    if "classes" in fields:
        targets: Values | Labels = Labels(
            np.array(fields["classes"], dtype=fields["dtype"]), fields["multilabel"]
        )
    else:
        targets = Values(Scaling(**fields["scaling"]), fields["flat"])
    each = list(zip(architecture.expressions, contents["members"], contents["weights"], strict=True))
    model = FittedModel(
        architecture,
        [architecture.network(member, weights) for member, (*_, weights) in enumerate(each)],
        [Member(expression, *numbers) for expression, numbers, _ in each],
        Scaling(**contents["scaling"]),
        contents["standardized"],
        targets,
        Loss(*contents["loss"]),
        TrainingRecord(**contents["history"]),
    )
    if (len(model.scaling.mean), targets.n_out) != (architecture.sizes[0], architecture.sizes[-1]):
        raise ValueError("its scaling or its targets do not fit its layers")
    if model.loss.name not in LOSSES:
        raise ValueError(f"its loss is {model.loss.name!r}")
    return model
