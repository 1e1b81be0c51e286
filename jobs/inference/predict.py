"""`evenkeel predict`: one row of results for each row of a file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from evenkeel.jobs.data.cache.cells import Column, convert_column
from evenkeel.jobs.data.cache.parsing import NumberFormat
from evenkeel.jobs.data.features import UNKNOWN_ROW, Rows
from evenkeel.jobs.data.files import find_files
from evenkeel.jobs.data.readers import reader_for
from evenkeel.jobs.inference.documents import documents_in, read_documents
from evenkeel.jobs.inference.output import Output, kept_columns, with_carried
from evenkeel.jobs.inference.reading import (
    header_of,
    only_column,
    reason,
    rows_at_once,
    rows_of,
    source_of,
    stated_keys,
)
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.metrics.binary import probabilities_of
from evenkeel.jobs.metrics.metric import Predictions
from evenkeel.jobs.spec.data import Source
from evenkeel.jobs.spec.models import CustomSpec, DssmSpec
from evenkeel.monitor.common.arrays import Array
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted, list_rows

_LISTED_PROBLEMS = 5


@dataclass(frozen=True)
class Block:
    rows: Rows
    carried: dict[str, pa.Array]
    """Columns that go from the input to the output."""
    problems: dict[int, str]
    """By position in the block."""


def predict(
    run: TrainedRun, file: Path, to: Path | None, keep: Sequence[str] = (), settings: Sequence[str] = ()
) -> None:
    features = list(run.layout.features) if run.job.model.labels() == "none" else run.inputs
    only = only_column(run, features)
    takes_text = only and all(run.layout.features[name].tokens for name in features)
    if only and takes_text and file.is_dir() and (inputs := documents_in(file)):
        if keep:
            raise InputError(f"Remove --keep: the text files in {file} have no columns.")
        blocks = _of_documents(run, file, inputs, only, stated_keys(settings).get("encoding"))
    else:
        source = source_of(run, file, settings, only)
        inputs, keep = find_files(source), kept_columns(keep, header_of(run, source))
        is_lines = only and run.job.model.windowed()
        blocks = (
            _of_lines(run, source, str(only), keep) if is_lines else _of_table(run, source, features, keep)
        )
    output, results = Output(to, run, inputs), _Results(run)
    output.write(map(results.of, blocks))
    results.tell(output)


def _of_table(
    run: TrainedRun, source: Source, features: Sequence[str], keep: Sequence[str]
) -> Iterator[Block]:
    is_sharded = len(find_files(source)) > 1
    with rows_of(run, source, features=features, keep=keep) as rows:
        kept = {name: rows.verbatim(name) for name in keep}
        for batch in rows.batches(rows_at_once(run)):
            first = int(batch.keys[0])
            unusable = rows.set_aside[slice(*np.searchsorted(rows.set_aside, [first, first + len(batch)]))]
            yield Block(
                batch,
                {name: cells.slice(first, len(batch)) for name, cells in kept.items()},
                {
                    key - first: reason(rows.row_errors[key], names_file=is_sharded)
                    for key in unusable.tolist()
                },
            )


def _of_documents(
    run: TrainedRun, folder: Path, paths: list[Path], column: str, encoding: str | None
) -> Iterator[Block]:
    for some in read_documents(folder, paths, encoding):
        with rows_of(run, {column: some.texts}) as rows:
            yield Block(rows.read(np.arange(rows.size)), {"file": pa.array(some.names)}, some.problems)


def _of_lines(run: TrainedRun, source: Source, column: str, keep: Sequence[str]) -> Iterator[Block]:
    """For a language model, whose own reading would cut the file into windows that cross its lines."""
    is_empty = True
    for path in find_files(source):
        for chunk in reader_for(path, source).read(path, source, [column, *keep]):
            for line, why in chunk.malformed.items():
                raise InputError(f"{path}, line {line} {why}.")
            if not len(chunk.lines):
                continue
            kept = {
                name: convert_column(chunk.columns, Column(name, "verbatim"), NumberFormat())[0]
                for name in keep
            }
            kept, is_empty = {"line": pa.array(chunk.lines)} | kept, False
            with rows_of(run, {column: chunk.columns[column]}) as rows:
                for batch in rows.batches(rows_at_once(run)):
                    yield Block(batch, {name: cells.take(batch.keys) for name, cells in kept.items()}, {})
    if is_empty:
        raise InputError(f"{source.files[0]} has no rows.")


class _Results:
    def __init__(self, run: TrainedRun) -> None:
        self._run, self._spec, self._classes = run, run.job.model, run.features.classes
        self._gives_logits = not isinstance(self._spec, CustomSpec) or self._spec.output == "logit"
        self._ranks_only = isinstance(self._spec, DssmSpec) and bool(self._spec.negative_sampling)
        self._unusable, self._first_problems = 0, list[str]()
        self._unknown: Counter[str] = Counter()

    def of(self, block: Block) -> pa.Table:
        parts = list(self._run.model.predictions(block.rows))
        found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        outputs, problems = found["output"], np.full(len(block.rows), None)
        if not self._gives_logits:
            problems[(outputs < 0) | (outputs > 1)] = "the model gives a probability outside 0 to 1"
        problems[~np.isfinite(outputs)] = "the model gives NaN or infinity"
        problems[list(block.problems)] = list(block.problems.values())
        is_unusable = problems.astype(bool)
        self._count(block.rows[~is_unusable], problems[is_unusable])
        with np.errstate(all="ignore"):
            results = {name: pa.array(own, mask=is_unusable) for name, own in self._columns(found).items()}
        return with_carried(block.carried, results | {"problem": pa.array(problems, pa.string())})

    def tell(self, output: Output) -> None:
        say = self._run.say
        say(f"Wrote {counted(output.rows, 'row')}{f' to {output.path}' * bool(output.path)}. {self._meaning}")
        for name, rows in (+self._unknown).items():
            say(f"In {counted(rows, 'row')}, {name} is missing or an id that the model does not know.")
        if self._unusable:
            heading = f"{counted(self._unusable, 'row')} could not be used. The column `problem` says why:"
            say("\n".join([heading, *list_rows(self._first_problems, self._unusable)]))

    def _columns(self, found: Predictions) -> dict[str, Array]:
        if "tokens" in found:
            loss = found["loss"].astype(np.float64)
            return {
                "probability": np.exp(-loss * found["tokens"]),
                "logloss": found["loss"],
                "perplexity": np.exp(loss).astype(np.float32),
                "tokens": found["tokens"].astype(np.int32),
            }
        if len(self._classes) > 2:
            logits = found["logits"]
            shares = np.exp(logits - logits.max(axis=1, keepdims=True))
            return {"label": np.array(self._classes)[logits.argmax(axis=1)], "probability": 1 / shares.sum(1)}
        probabilities = probabilities_of(found["output"], self._gives_logits)
        columns = {"probability": probabilities.astype(np.float32)}
        if self._spec.labels() == "classes":
            return {"label": np.array(self._classes)[(probabilities >= 0.5).astype(int)]} | columns
        return columns | ({"score": found["output"]} if self._ranks_only else {})

    @property
    def _meaning(self) -> str:
        if self._spec.labels() == "none":
            return (
                "`probability` is that of the whole text, and `logloss` and `perplexity` are for each token."
            )
        if len(self._classes) > 2:
            return "`probability` is that of the row's `label`."
        if self._ranks_only:
            return (
                "This model was trained to rank items against negatives, so rank by `score`: "
                "`probability` is only its sigmoid, and no chance of a click."
            )
        whatever = ", whatever the row's `label`" * (self._spec.labels() == "classes")
        return f"`probability` is that of the class {self._classes[1]}{whatever}."

    def _count(self, usable: Rows, problems: Array) -> None:
        self._unusable += len(problems)
        self._first_problems += problems[: _LISTED_PROBLEMS - len(self._first_problems)].tolist()
        for name in self._run.inputs:
            if self._run.features.columns[name].kind == "id":
                self._unknown[name] += int((usable.cells(self._run.layout, name) == UNKNOWN_ROW).sum())
