"""The commands that use a trained run. Results go to standard output, and all else to standard error."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evenkeel.launcher.commands import options
from evenkeel.monitor.phrases import printable

if TYPE_CHECKING:
    from evenkeel.jobs.serving.run import TrainedRun

Best = Annotated[bool, typer.Option("--best", help="Take the best model, not the last good checkpoint.")]
ModelFile = Annotated[
    Path | None, typer.Option("--model-file", metavar="FILE", help="A custom model's file, if it has moved.")
]
Reading = Annotated[
    list[str] | None,
    typer.Option(
        "--read",
        metavar="KEY=VALUE",
        help="A key of a source, such as sheet=Test, for the input. May repeat.",
    ),
]
Table = Annotated[
    Path | None,
    typer.Option(
        "-o", "--output", metavar="OUT.csv", help="A .csv, .tsv or .parquet file. Else standard output."
    ),
]
Keep = Annotated[
    list[str] | None,
    typer.Option(
        "--keep", metavar="COLUMN,...", help="Columns of the input to copy to the output, or * for all."
    ),
]


def evaluate(
    run: options.Run,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Labelled rows.", show_default=False)
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    best: Best = False,
    reading: Reading = None,
    model_file: ModelFile = None,
) -> None:
    """Score a run's model on labelled rows."""
    from evenkeel.jobs.serving import evaluating

    # A user's model may print.
    with redirect_stdout(sys.stderr):
        found = evaluating.evaluate(_opened(run, best, model_file), files, reading or ())
    print(json.dumps(found, indent=1) if as_json else printable("\n".join(evaluating.in_words(found))))


def predict(
    run: options.Run,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A file, a glob, or a folder of shards or of text files.", show_default=False
        ),
    ],
    output: Table = None,
    keep: Keep = None,
    best: Best = False,
    reading: Reading = None,
    model_file: ModelFile = None,
) -> None:
    """Write the model's prediction for each row of a file, in order."""
    from evenkeel.jobs.serving import predicting

    predicting.predict(_opened(run, best, model_file), file, output, keep or (), reading or ())


def _opened(run: Path, best: bool, model_file: Path | None = None) -> "TrainedRun":
    from evenkeel.jobs.serving.run import TrainedRun

    return TrainedRun(run, _say, best=best, model_file=model_file)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
