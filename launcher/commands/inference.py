"""The commands that use a trained run. Results go to standard output, and all else to standard error."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evenkeel.launcher.commands.options import Run, Texts, repeatable
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import printable

if TYPE_CHECKING:
    from evenkeel.jobs.data.storage.locations import Location
    from evenkeel.jobs.inference.trained_run import TrainedRun

Best = Annotated[bool, typer.Option("--best", help="Use the best model instead of the last good checkpoint.")]
ModelFile = Annotated[
    Path | None, typer.Option("--model-file", metavar="FILE", help="A custom model's file, if it has moved.")
]
ReadSettings = Annotated[
    Texts,
    repeatable("--read", "KEY=VALUE", "How to read the input: a key of a data source, such as sheet=Test."),
]
OutputFile = Annotated[
    str | None,
    typer.Option(
        "-o",
        "--output",
        metavar="OUT.csv",
        help="A .csv, .tsv or .parquet file. The default is standard output.",
    ),
]
Items = Annotated[
    str | None,
    typer.Option(
        "--items", metavar="FILE", help="A file with one item per row. The default is the run's catalogue."
    ),
]
Verbatim = Annotated[
    bool,
    typer.Option(
        "--verbatim", help="In CSV and TSV, do not escape cells that a spreadsheet would run as formulas."
    ),
]
Index = Annotated[
    str | None,
    typer.Option(
        "--index",
        metavar="KIND",
        help="A Faiss index of the items: auto, or a factory string such as HNSW32.",
    ),
]
VectorWidth = Annotated[
    int | None,
    typer.Option(
        min=1, max=1 << 16, metavar="N", help="Pad the vectors with zeros to this width, to suit a quantiser."
    ),
]
Keep = Annotated[
    Texts,
    typer.Option(
        "--keep", metavar="COLUMN,...", help="Columns of the input to copy to the output, or * for all."
    ),
]


def evaluate(
    run: Run,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Files of labelled rows.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    best: Best = False,
    read_settings: ReadSettings = None,
    model_file: ModelFile = None,
) -> None:
    """Compute a model's metrics on labelled rows.

    The files need the columns that the model was trained on, including the label.

    \b
    Examples:
      evenkeel evaluate runs/clicks test.csv
      evenkeel evaluate runs/clicks test.csv --best --json
    """
    from evenkeel.jobs.inference import evaluate

    # A user's model may print.
    with redirect_stdout(sys.stderr):
        evaluation = evaluate.evaluate(
            _open_run(run, best, model_file), list(map(_locate, files)), read_settings or ()
        )
    lines = evaluate.format_evaluation(evaluation)
    print(json.dumps(evaluation, indent=1) if as_json else printable("\n".join(lines)))


def predict(
    run: Run,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A file, a glob, or a folder of shards or of text files.")
    ],
    output: OutputFile = None,
    keep: Keep = None,
    verbatim: Verbatim = False,
    best: Best = False,
    read_settings: ReadSettings = None,
    model_file: ModelFile = None,
) -> None:
    """Write a prediction for each row of a file.

    The output has the order of the input. A row that cannot be used gets empty results, and the reason in the
    column named problem.

    \b
    Examples:
      evenkeel predict runs/clicks new.csv -o predictions.csv --keep user,item
    """
    from evenkeel.jobs.inference import predict

    predict.predict(
        _open_run(run, best, model_file),
        _locate(file),
        _locate_optional(output),
        keep or (),
        read_settings or (),
        verbatim=verbatim,
    )


def recommend(
    run: Run,
    ids: Annotated[Texts, repeatable("--user", "ID", "The id of a user.")] = None,
    queries: Annotated[
        Texts, repeatable("--query", "TEXT", "A query, for a user tower that takes a text.")
    ] = None,
    features: Annotated[
        Texts, repeatable("--feature", "NAME=VALUE", "The value of a feature of the user tower.")
    ] = None,
    users: Annotated[str | None, typer.Option(metavar="FILE", help="A file with one user per row.")] = None,
    all_users: Annotated[
        bool, typer.Option("--all-users", help="Recommend for every user in the run's catalogue.")
    ] = False,
    k: Annotated[int, typer.Option("-k", min=1, metavar="K", help="The number of items for each user.")] = 10,
    exclude_seen: Annotated[
        bool, typer.Option("--exclude-seen", help="Do not recommend items from the user's training rows.")
    ] = False,
    include_seen: Annotated[
        bool,
        typer.Option(
            "--include-seen", help="Recommend seen items too, even if the job sets model.exclude_seen."
        ),
    ] = False,
    items: Items = None,
    index: Index = None,
    vector_width: VectorWidth = None,
    keep: Annotated[
        Texts,
        typer.Option(
            "--keep", metavar="COLUMN,...", help="More columns to show of each item, such as a title."
        ),
    ] = None,
    output: OutputFile = None,
    verbatim: Verbatim = False,
    best: Best = False,
    read_settings: ReadSettings = None,
) -> None:
    """List the top items for users or queries.

    It needs a two-tower model. The search is exact unless you pass --index.

    \b
    Examples:
      evenkeel recommend runs/clicks --user 196 -k 5 --exclude-seen
      evenkeel recommend runs/clicks --all-users -o top.parquet
    """
    from evenkeel.jobs.inference import recommend

    if exclude_seen and include_seen:
        raise InputError("Pass either --exclude-seen or --include-seen.")
    request = recommend.Request(
        ids=ids or (),
        queries=queries or (),
        features=features or (),
        users=_locate_optional(users),
        items=_locate_optional(items),
        all_users=all_users,
        k=k,
        index=index,
        vector_width=vector_width,
        exclude_seen=exclude_seen if exclude_seen or include_seen else None,
        keep=keep or (),
        settings=read_settings or (),
    )
    recommend.recommend(_open_run(run, best), request, _locate_optional(output), verbatim=verbatim)


def generate(
    run: Run,
    prompts: Annotated[
        Texts, repeatable("--prompt", "TEXT", "The text to continue, or a seq2seq input.")
    ] = None,
    file: Annotated[
        str | None, typer.Option("--prompts", metavar="FILE", help="A file with one prompt per row.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1e6,
            metavar="T",
            help="The sampling temperature. 0 is greedy decoding. The default is 1, or 0 for seq2seq.",
        ),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(min=1, max=1 << 30, metavar="K", help="Sample from the K most likely tokens."),
    ] = None,
    length: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1_000_000,
            metavar="N",
            help="The number of tokens to generate. The default is 200, or the whole output for seq2seq.",
        ),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=(1 << 31) - 1, metavar="N", help="A seed that makes sampling repeatable."),
    ] = None,
    output: OutputFile = None,
    verbatim: Verbatim = False,
    best: Best = False,
    read_settings: ReadSettings = None,
) -> None:
    """Generate text with a language or seq2seq model.

    A language model continues each prompt. A seq2seq model takes each prompt as its input.

    \b
    Examples:
      evenkeel generate runs/plays --prompt "ROMEO:" --temperature 0.8
    """
    from evenkeel.jobs.inference import generate

    sampling = generate.Sampling(temperature=temperature, top_k=top_k, length=length, seed=seed)
    generate.generate(
        _open_run(run, best),
        prompts or (),
        _locate_optional(file),
        sampling,
        _locate_optional(output),
        read_settings or (),
        verbatim=verbatim,
    )


def export(
    run: Run,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="DIR", help="A new folder, or an earlier export.")
    ],
    force: Annotated[bool, typer.Option("--force", help="Export a run that its gates rejected.")] = False,
    new_version: Annotated[
        bool,
        typer.Option(
            "--new-version", help="Write to the next numbered folder in DIR, for TensorFlow Serving."
        ),
    ] = False,
    items: Items = None,
    no_users: Annotated[
        bool, typer.Option("--no-users", help="Do not export the users' features and seen items.")
    ] = False,
    index: Index = None,
    vector_width: VectorWidth = None,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="Export even if some items or users are missing.")
    ] = False,
    best: Best = False,
    read_settings: ReadSettings = None,
    model_file: ModelFile = None,
) -> None:
    """Export a model as a TensorFlow SavedModel.

    The SavedModel takes raw features. The export of a two-tower model also holds its items and users.

    \b
    Examples:
      evenkeel export runs/clicks -o model
      evenkeel export runs/clicks -o models/clicks --new-version
    """
    from evenkeel.jobs.export import catalogue, folder

    options = catalogue.CatalogueOptions(
        items=_locate_optional(items),
        settings=read_settings or (),
        with_users=not no_users,
        index=index,
        vector_width=vector_width,
        allow_partial=allow_partial,
    )
    opened = _open_run(run, best, model_file)
    print(
        printable(
            folder.export(opened, _locate(output), force=force, new_version=new_version, options=options)
        )
    )


def _open_run(run: Path, best: bool, model_file: Path | None = None) -> "TrainedRun":
    from evenkeel.jobs.inference.trained_run import TrainedRun

    return TrainedRun(run, _notify, best=best, model_file=model_file)


def _locate(text: str) -> "Location":
    """Paths and URLs are taken as text, since `Path` would make one slash of the two in `s3://`."""
    from evenkeel.jobs.data.storage.locations import to_location

    return to_location(text)


def _locate_optional(text: str | None) -> "Location | None":
    return None if text is None else _locate(text)


def _notify(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
