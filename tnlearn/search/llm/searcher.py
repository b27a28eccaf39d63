"""`LLMSymRegressor`: the search for a neuron by a language model."""

from __future__ import annotations

import itertools
import json
import sys
from collections import Counter
from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from tnlearn.compiler.ir import Node
from tnlearn.errors import ExpressionError
from tnlearn.inputs.parameters import count
from tnlearn.search.additive import learning_neurons, read_form
from tnlearn.search.base import Found, History, Limits, Searcher
from tnlearn.search.engine.data import Data
from tnlearn.search.llm.fitting import Fitter
from tnlearn.search.llm.prompts import Prompts
from tnlearn.search.llm.providers import Config, LLMError, read_config
from tnlearn.search.llm.replies import CUT_OFF, Reply, read_reply
from tnlearn.search.llm.skeleton import Equation, Skeleton

_PATIENCE = 3  # rounds without an answer, after which a search stops


class LLMSymRegressor(Searcher, kind="LLMSymRegressor"):
    """A language model proposes formulas for `y = b + Σ_k Σ_j c_kj f_k(x_j)`, and is shown how they scored.

    Its replies are read by the grammar, and never run.

    Args:
        llm_config: "model" as "provider/model"; optionally "api_key", "base_url", "temperature", "top_p",
            "max_tokens", "timeout", "max_retries" and "extra_body".
        max_iterations: rounds of requests.
        samples_per_iteration: requests in a round, which are sent together.
        background: what the data is about, for the prompt.
        verbose: 0 is quiet, 1 shows a progress bar, and 2 also each reply's outcome.
        max_params: the most `params` in an equation.
        n_restarts: starts of the descent that fits the constants inside functions.
        bfgs_maxiter: iterations for each start.
        extra_prompt: text to follow the equation's template in the prompt.
        exp_dir: the folder for `save`. None is "llm_search".
        save: whether to write every reply, and the best equation, to new files in `exp_dir`.
        random_state: the seed of the prompts and the starts. The model's own sampling is up to its server.
        coefficients: "shared" by all features, "per_feature", or "auto" for the latter where it pays.
        task: "regression", "classification", or "auto", which takes text and categories for class labels.
        device: where terms are evaluated. None is CUDA if there is one, and otherwise the CPU.

    Attributes:
        best_equation_: the equation with the highest score, as "return ..." in x and `params`.
        best_params_: the values of its `params`.
        best_score_: its negative mean squared error.
    """

    _limits: ClassVar[Limits] = {
        **dict.fromkeys(("max_iterations", "samples_per_iteration", "n_restarts", "bfgs_maxiter"), count),
        "max_params": partial(count, least=2),
    }

    def __init__(
        self,
        llm_config: Mapping[str, Any] | None = None,
        max_iterations: int = 20,
        samples_per_iteration: int = 8,
        background: str | None = None,
        verbose: int = True,
        max_params: int = 10,
        n_restarts: int = 5,
        bfgs_maxiter: int = 200,
        extra_prompt: str | None = None,
        exp_dir: str | PathLike[str] | None = None,
        save: bool = False,
        random_state: Any = None,
        *,
        coefficients: str = "auto",
        task: str = "auto",
        device: str | torch.device | None = None,
    ) -> None:
        self.llm_config = llm_config
        self.max_iterations = max_iterations
        self.samples_per_iteration = samples_per_iteration
        self.background = background
        self.verbose = verbose
        self.max_params = max_params
        self.n_restarts = n_restarts
        self.bfgs_maxiter = bfgs_maxiter
        self.extra_prompt = extra_prompt
        self.exp_dir = exp_dir
        self.save = save
        self.random_state = random_state
        self.coefficients = coefficients
        self.task = task
        self.device = device

    def __setattr__(self, name: str, value: Any) -> None:
        # A pipeline prints and pickles the parameters of its steps itself, so the value has to guard the key.
        if name == "llm_config" and isinstance(value, Mapping) and not isinstance(value, Config):
            value = Config(value)
        super().__setattr__(name, value)

    def get_neuron_formula(self) -> str:
        """The same as `neuron`."""
        return self.neuron

    def _search(self, data: Data, rng: np.random.Generator) -> Found:
        endpoint = read_config(self.llm_config)
        from tnlearn.search.llm.chat import Chat

        prompts = Prompts(data, self.max_params, self.background, self.extra_prompt, rng)
        form = read_form(self.coefficients, data)
        experience = _Experience(self.max_params, Fitter(data, form, self.n_restarts, self.bfgs_maxiter, rng))
        log = _new_log(Path(self.exp_dir or "llm_search").expanduser()) if self.save else None
        error: BaseException | None = None
        silent = 0  # rounds in a row in which the server answered no request
        with Chat(endpoint) as chat, History("iteration", self.max_iterations, self.verbose) as history:
            try:
                while len(history) < self.max_iterations and not error:
                    replies, error = chat.ask(prompts.chats(self.samples_per_iteration, experience.ranked()))
                    outcomes: list[Equation | str] = ["interrupted"] * len(replies)
                    try:
                        outcomes = experience.add(replies)
                    finally:  # Ctrl-C most often comes in a fit, and the replies have been paid for
                        self._report(replies, outcomes, experience, history, log)
                    silent = 0 if any(reply.answered for reply in replies) else silent + 1
                    error = error or _hopeless(replies, history, silent)
            except (KeyboardInterrupt, OSError) as interruption:
                error = interruption
        if not (ranked := experience.ranked()):
            reasons = "; ".join(f"{cause} ({times}x)" for cause, times in experience.failures.most_common(3))
            raise error or LLMError(f"no reply was usable: {reasons}")
        best = ranked[0]
        if error:
            error.add_note("The searcher is fitted with the best formula that it had found by then.")
        attributes = {
            "best_equation_": best.text,
            "best_params_": best.params,
            "best_score_": -best.formula.mse,
        }
        return Found([fitted.formula for fitted in ranked], history, attributes, error)

    def _neurons(self, data: Data, rng: np.random.Generator) -> list[str]:
        self.coefficients = "per_feature"
        found = self._search(data, rng)
        if found.error:
            raise found.error
        return learning_neurons(found)

    def _report(
        self,
        replies: list[Reply],
        outcomes: list[Equation | str],
        experience: _Experience,
        history: History,
        log: Path | None,
    ) -> None:
        """Add an iteration to the history, and to the files."""
        best = next(iter(experience.ranked()), None)
        failures = [outcome for outcome in outcomes if isinstance(outcome, str)]
        r2 = best.formula.r2 if best else np.nan
        history.add(r2, usable=len(outcomes) - len(failures), failures=failures)
        for reply, outcome in zip(replies, outcomes):
            record = {"failure": outcome} if isinstance(outcome, str) else _described(outcome)
            if (self.verbose or 0) > 1:
                history.bar.write(json.dumps(record), file=sys.stderr)
            if log:
                with log.open("a", encoding="utf-8") as file:
                    print(json.dumps({"iteration": len(history), "reply": reply.text, **record}), file=file)
        if best and log:
            text = json.dumps(_described(best), indent=2)
            log.with_name(f"{log.stem}-best.json").write_text(text, encoding="utf-8")


def _hopeless(replies: list[Reply], history: History, silent: int) -> LLMError | None:
    """Why further rounds would only cost time and money, if they would."""
    failures = history[-1]["failures"]
    if len(history) == 1 and not history[0]["usable"] and all(it.lasting or it.cut_off for it in replies):
        return LLMError(f"every request failed: {failures[0]}")
    if silent >= _PATIENCE:
        return LLMError(f"the search was cut short: every request of {silent} rounds failed: {failures[0]}")
    return None


class _Experience:
    """The buffer of the formulas that were proposed. Each is fitted once."""

    def __init__(self, most_params: int, fitter: Fitter) -> None:
        self.most_params, self.fitter = most_params, fitter
        self.known: dict[frozenset[Node], Equation | str] = {}
        self.failures: Counter[str] = Counter()

    def add(self, replies: list[Reply]) -> list[Equation | str]:
        """The fit of each reply's formula, or why it has none."""
        read = list(map(self._read, replies))
        new: dict[frozenset[Node], Skeleton] = {}
        for it in read:
            if isinstance(it, Skeleton) and frozenset(it.terms) not in self.known:
                new.setdefault(frozenset(it.terms), it)
        fitted = self.fitter.fit(list(new.values()))
        self.known |= {frozenset(skeleton.terms): outcome for skeleton, outcome in fitted.items()}
        outcomes = [it if isinstance(it, str) else self.known[frozenset(it.terms)] for it in read]
        self.failures.update(outcome for outcome in outcomes if isinstance(outcome, str))
        return outcomes

    def _read(self, reply: Reply) -> Skeleton | str:
        try:
            return reply.failure or Skeleton(read_reply(reply.text, self.most_params), self.most_params)
        except ExpressionError as error:
            return CUT_OFF if reply.cut_off else error.cause

    def ranked(self) -> list[Equation]:
        """Best first. Of fits that are exact but for rounding, the shortest wins."""
        fits = (outcome for outcome in self.known.values() if not isinstance(outcome, str))
        return sorted(fits, key=lambda it: (-it.formula.r2, len(it.text)))


def _described(fitted: Equation) -> dict[str, Any]:
    formula = fitted.formula
    return {
        "equation": fitted.text,
        "params": fitted.params.tolist(),
        "neuron": str(formula),
        "score": -formula.mse,
    }


def _new_log(folder: Path) -> Path:
    """A file that no earlier run has written."""
    folder.mkdir(parents=True, exist_ok=True)
    for run in itertools.count(1):
        try:
            (path := folder / f"run-{run}.jsonl").touch(exist_ok=False)
            break
        except FileExistsError:
            continue
    return path
