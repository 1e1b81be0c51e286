"""`evenkeel generate`: a language model continues a prompt, and a seq2seq model answers an input."""

import math
import secrets
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.artifacts.inputs import Input
from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.data.storage.locations import Location
from evenkeel.jobs.inference.output import TableWriter
from evenkeel.jobs.inference.reading import find_inputs, open_rows, read_options
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.models.bundle import Generation
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.formatting import counted, printable

_DEFAULT_LENGTH = 200
_LOGITS_AT_ONCE, _MAX_ROWS_AT_ONCE = 1 << 25, 256
_SEEDS = 1 << 31


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    length: int | None = None
    seed: int | None = None


def generate(
    run: TrainedRun,
    prompts: Sequence[str],
    file: Location | None,
    sampling: Sampling,
    to: Location | None,
    settings: Sequence[str] = (),
    *,
    verbatim: bool = False,
) -> None:
    """Generate text. For prompts from the command line, print plain text unless `to` names a file."""
    if not (generation := run.model.bundle.generation):
        raise InputError(
            f"Only a language_model or a seq2seq model generates text, and this is a {run.job.model.kind} model. "
            "Use `evenkeel predict`."
        )
    if (prompts and file) or not (prompts or file or generation.continues_prompt):
        raise InputError("Give the input: either with --prompt TEXT, or with --prompts FILE.")
    if any("\ud800" <= character <= "\udfff" for prompt in prompts for character in prompt):
        raise InputError("--prompt is not valid text. Check the terminal's encoding.")
    generator = _Generator(run, generation, sampling)
    inputs = find_inputs(run, file, read_options(run, settings, generator.column)) if file else []
    writer = TableWriter(to, run, [each.path for each in inputs], verbatim=verbatim)
    if inputs:
        writer.write(_generate_for_file(run, generator, inputs))
    else:
        prompts = list(prompts) or [""]
        texts = [text for batch in generator.batches(prompts) for text in generator.texts(batch)]
        if to:
            writer.write([pa.table({"prompt": prompts, "text": texts})])
        for text in () if to else texts:
            print(printable(text) if sys.stdout.isatty() else text)
    if writer.path:
        run.notify(f"Wrote {counted(writer.rows, 'row')} to {writer.path}.")
    if generator.unknown:
        run.notify(f"The input holds {counted(generator.unknown, 'token')} that the model does not know.")
    if generator.truncated:
        run.notify(
            f"Of {counted(generator.truncated, 'input')}, the model read only the first {generator.width} tokens."
        )


def _generate_for_file(run: TrainedRun, generator: "_Generator", inputs: list[Input]) -> Iterator[pa.Table]:
    with open_rows(run, inputs, features=[], keep=[generator.column]) as rows:
        cells, errors = rows.verbatim(generator.column), rows.row_errors
        for keys in generator.batches(range(rows.size)):
            prompts = cells.slice(keys[0], len(keys)).fill_null("").to_pylist()
            problems = [errors[key].describe(with_file=False) if key in errors else None for key in keys]
            texts = pa.array(generator.texts(prompts), mask=np.array(problems, bool))
            yield pa.table({"prompt": prompts, "text": texts, "problem": pa.array(problems, pa.string())})
        if errors:
            run.notify(f"{counted(len(errors), 'row')} could not be used. The column `problem` says why.")


class _Generator:
    def __init__(self, run: TrainedRun, generation: Generation, sampling: Sampling) -> None:
        self._run, self._continues = run, generation.continues_prompt
        self._prompt, self._target = generation.prompt, generation.target
        self.column = run.features.columns[self._prompt].name
        self.width = run.layout.features[self._prompt].width
        self.unknown = self.truncated = 0
        target = run.layout.features[self._target]
        logits = target.width * (target.vocabulary_size or 1)
        self._rows_at_once = max(1, min(_MAX_ROWS_AT_ONCE, _LOGITS_AT_ONCE // logits))
        self._length = sampling.length or (_DEFAULT_LENGTH if self._continues else target.width)
        self._top_k, self._temperature = sampling.top_k or 0, sampling.temperature or 0.0
        if not math.isfinite(self._temperature):
            raise InputError("--temperature must be a finite number, such as 0.8.")
        if sampling.temperature is None and self._continues:
            self._temperature = 1.0
        elif sampling.temperature is None and sampling.top_k:
            raise InputError("This model decodes greedily unless it has a --temperature. Add one.")
        self._seed = secrets.randbelow(1_000_000) if sampling.seed is None else sampling.seed
        if sampling.seed is None and self._temperature:
            run.notify(f"To get the same text again, pass --seed {self._seed}.")

    def batches(self, values: Sequence[Any]) -> Iterator[Sequence[Any]]:
        size = self._rows_at_once
        return (values[start : start + size] for start in range(0, len(values), size))

    def texts(self, prompts: Sequence[str]) -> list[str]:
        features, ids = self._run.features, np.zeros((len(prompts), self.width), np.int32)
        for row, prompt in zip(ids, prompts, strict=True):
            tokens = features.encode(self._prompt, prompt)
            self.unknown += int((tokens == UNKNOWN_ROW).sum())
            self.truncated += len(tokens) > self.width and not self._continues
            tokens = tokens[1 - self.width :] if self._continues else tokens[: self.width]
            row[: len(tokens)] = tokens
        generated = self._generate(ids, self._length, self._temperature, self._top_k, self._seed).numpy()
        self._seed = (self._seed + 1_000_003) % _SEEDS
        if not self._continues:
            return [features.decode(self._target, row) for row in generated]
        return [self._append_to_prompt(prompt, row) for prompt, row in zip(prompts, generated, strict=True)]

    def _append_to_prompt(self, prompt: str, row: Any) -> str:
        """Return the prompt as it was typed, then a space if the tokenizer would put one, then the generated text."""
        tokenizer = self._run.features.columns[self._target].tokenizer
        new = self._run.features.decode(self._target, row)
        if tokenizer.tokens == "characters" or not prompt[-1:].strip():
            return prompt + new
        boundary = [*tokenizer.split(prompt)[-1:], self._run.features.decode(self._target, row[:1])]
        return f"{prompt} {new}" if " " in tokenizer.join(boundary) else prompt + new

    @cached_property
    def _generate(self) -> Any:
        # TensorFlow must not be imported before the run has loaded it quietly.
        from evenkeel.jobs.inference.graph import InferenceGraph, trace_generate
        from evenkeel.jobs.inference.mapped_tensors import mapped_tables

        with writing_to(Path(gettempdir())):
            tables = mapped_tables(self._run.weights, None)
        return trace_generate(
            InferenceGraph(self._run.model, self._run.layout, tables), self._prompt, self.width
        )
