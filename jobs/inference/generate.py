"""`evenkeel generate`: a language model goes on from a prompt, and a seq2seq model answers an input."""

import math
import secrets
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.features import UNKNOWN_ROW
from evenkeel.jobs.inference.output import Output
from evenkeel.jobs.inference.reading import existing_files, reason, rows_of, source_of
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.models import LanguageModelSpec, Seq2SeqSpec
from evenkeel.jobs.spec.models.sequences import INPUT, TARGET, TEXT
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, printable

_USUAL_LENGTH = 200
_LOGITS_AT_ONCE, _MOST_ROWS_AT_ONCE = 1 << 25, 256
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
    file: Path | None,
    sampling: Sampling,
    to: Path | None,
    settings: Sequence[str] = (),
) -> None:
    """Prompts on the command line give plain text, unless there is a file to write."""
    spec = run.job.model
    if not isinstance(spec, LanguageModelSpec | Seq2SeqSpec):
        raise InputError(
            f"Only a language_model or a seq2seq model writes text, and this is a {spec.kind} model. "
            "Use `evenkeel predict`."
        )
    if (prompts and file) or not (prompts or file or isinstance(spec, LanguageModelSpec)):
        raise InputError("Give the input: either with --prompt TEXT, or with --prompts FILE.")
    if any("\ud800" <= character <= "\udfff" for prompt in prompts for character in prompt):
        raise InputError("--prompt is not valid text. Check the terminal's encoding.")
    writer = _Writer(run, sampling)
    source = file and source_of(run, file, settings, writer.column)
    output = Output(to, run, existing_files([source] if source else []))
    if source:
        output.write(_of_file(run, writer, source))
    else:
        prompts = list(prompts) or [""]
        texts = [text for some in writer.batches(prompts) for text in writer.texts(some)]
        if to:
            output.write([pa.table({"prompt": prompts, "text": texts})])
        for text in () if to else texts:
            print(printable(text) if sys.stdout.isatty() else text)
    if output.path:
        run.say(f"Wrote {counted(output.rows, 'row')} to {output.path}.")
    if writer.unknown:
        run.say(f"The input holds {counted(writer.unknown, 'token')} that the model does not know.")
    if writer.cut:
        run.say(f"Of {counted(writer.cut, 'input')}, the model read only the first {writer.width} tokens.")


def _of_file(run: TrainedRun, writer: "_Writer", source: Source) -> Iterator[pa.Table]:
    with rows_of(run, source, features=[], keep=[writer.column]) as rows:
        cells = rows.verbatim(writer.column)
        for keys in writer.batches(range(rows.size)):
            prompts = cells.slice(keys[0], len(keys)).fill_null("").to_pylist()
            problems = [reason(rows.row_errors[key]) if key in rows.row_errors else None for key in keys]
            texts = pa.array(writer.texts(prompts), mask=np.array(problems, bool))
            yield pa.table({"prompt": prompts, "text": texts, "problem": pa.array(problems, pa.string())})
        if rows.row_errors:
            run.say(
                f"{counted(len(rows.row_errors), 'row')} could not be used. The column `problem` says why."
            )


class _Writer:
    def __init__(self, run: TrainedRun, sampling: Sampling) -> None:
        self._run, self._continues = run, isinstance(run.job.model, LanguageModelSpec)
        self._reads, self._writes = (TEXT, TEXT) if self._continues else (INPUT, TARGET)
        self.column, self.width = (
            run.features.columns[self._reads].name,
            run.layout.features[self._reads].width,
        )
        self.unknown = self.cut = 0
        written = run.layout.features[self._writes]
        logits = written.width * (written.vocabulary_size or 1)
        self._rows_at_once = max(1, min(_MOST_ROWS_AT_ONCE, _LOGITS_AT_ONCE // logits))
        self._length = sampling.length or (_USUAL_LENGTH if self._continues else written.width)
        self._top_k, self._temperature = sampling.top_k or 0, sampling.temperature or 0.0
        if not math.isfinite(self._temperature):
            raise InputError("--temperature must be a finite number, such as 0.8.")
        if sampling.temperature is None and self._continues:
            self._temperature = 1.0
        elif sampling.temperature is None and sampling.top_k:
            raise InputError("This model takes the likeliest token unless it has a --temperature. Add one.")
        self._seed = secrets.randbelow(1_000_000) if sampling.seed is None else sampling.seed
        if sampling.seed is None and self._temperature:
            run.say(f"To get the same text again, pass --seed {self._seed}.")

    def batches(self, every: Sequence[Any]) -> Iterator[Sequence[Any]]:
        return (
            every[start : start + self._rows_at_once] for start in range(0, len(every), self._rows_at_once)
        )

    def texts(self, prompts: Sequence[str]) -> list[str]:
        features, ids = self._run.features, np.zeros((len(prompts), self.width), np.int32)
        for row, prompt in zip(ids, prompts, strict=True):
            tokens = features.encode(self._reads, prompt)
            self.unknown += int((tokens == UNKNOWN_ROW).sum())
            self.cut += len(tokens) > self.width and not self._continues
            tokens = tokens[1 - self.width :] if self._continues else tokens[: self.width]
            row[: len(tokens)] = tokens
        written = self._write(ids, self._length, self._temperature, self._top_k, self._seed).numpy()
        self._seed = (self._seed + 1_000_003) % _SEEDS
        if not self._continues:
            return [features.decode(self._writes, row) for row in written]
        return [self._continued(prompt, row) for prompt, row in zip(prompts, written, strict=True)]

    def _continued(self, prompt: str, row: Any) -> str:
        """The prompt stays as it was typed. After a word, the usual spacing follows it."""
        tokenizer = self._run.features.columns[TEXT].tokenizer
        new = self._run.features.decode(TEXT, row)
        if tokenizer.tokens == "characters" or not prompt[-1:].strip():
            return prompt + new
        seam = [*tokenizer.split(prompt)[-1:], self._run.features.decode(TEXT, row[:1])]
        is_spaced = " " in tokenizer.join(seam)
        return prompt + " " * is_spaced + new

    @cached_property
    def _write(self) -> Any:
        model = self._run.model
        from evenkeel.jobs.inference.graph import Graph, writing_function

        return writing_function(
            Graph(model, self._run.layout, texts_end=not self._continues), self._reads, self.width
        )
