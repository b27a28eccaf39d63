"""What a fit shows while it runs: printed lines, a progress bar and live curves."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tnlearn.estimators.model.fitted import TrainingRecord
from tnlearn.estimators.training.distributed import is_chief
from tnlearn.estimators.training.loop import Epoch
from tnlearn.inputs.parameters import count, flag
from tnlearn.inputs.progress import ProgressBar

FIGURE = "training_curves.png"
BAR_DELAY = 2.0  # seconds; a shorter fit shows no bar


def _figure_path(save: Any) -> Path | None:
    if not isinstance(save, str | os.PathLike):
        return Path(FIGURE) if flag("save", save) else None
    path = Path(save).expanduser()
    return path / FIGURE if path.is_dir() or os.fspath(save).endswith(("/", os.sep)) else path


class Progress:
    """Keeps the loss curves, each the mean over the members that are still finite, and shows them."""

    def __init__(self, params: Mapping[str, Any], epochs: int, before: TrainingRecord | None) -> None:
        self.epochs, self.done = epochs, 0
        self.train_loss = list(before.train_loss) if before else []
        self.valid_loss = list(before.valid_loss) if before else []
        interval, path, chief = params["interval"], _figure_path(params["save"]), is_chief()
        interval = count("interval", 0 if interval is None else interval, least=0)
        self.interval = interval if chief else 0
        self.visual_interval = count("visual_interval", params["visual_interval"])
        self.visual = flag("visual", params["visual"]) and chief
        self.path = path if chief else None
        self.bar: Any = None
        self.curves: Any = None

    def __enter__(self) -> None:
        if self.visual or self.path:
            from tnlearn.estimators.plots import Curves  # matplotlib is slow to import

            self.curves = Curves(live=self.visual, path=self.path)
        if is_chief() and sys.stderr is not None and sys.stderr.isatty():
            self.bar = ProgressBar(total=self.epochs, unit="epoch", delay=BAR_DELAY, leave=False)

    def update(self, epoch: Epoch) -> None:
        if not epoch.alive.any():
            return
        self.done += 1
        self.train_loss.append(float(epoch.train_loss[epoch.alive].mean()))
        text = f"loss {self.train_loss[-1]:.4g}"
        if epoch.valid_loss is not None:
            self.valid_loss.append(float(epoch.valid_loss[epoch.alive].mean()))
            text += f", validation loss {self.valid_loss[-1]:.4g}"
        if self.bar is not None:
            self.bar.set_postfix_str(text, refresh=False)
            self.bar.update()
        if self.interval and self.done % self.interval == 0:
            (print if self.bar is None else self.bar.write)(f"epoch {self.done}/{self.epochs}: {text}")
        if self.visual and self.done % self.visual_interval == 0:
            self.curves.draw(self.train_loss, self.valid_loss)

    def __exit__(self, *exception: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def finish(self) -> None:
        if self.curves and self.train_loss:
            self.curves.draw(self.train_loss, self.valid_loss)
            self.curves.save()
