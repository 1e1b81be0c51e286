"""The folder of an export, which appears whole or not at all."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet

from evenkeel.jobs.data.cache.scratch import blocks
from evenkeel.jobs.data.storage.locations import Location, find_entry, list_folder
from evenkeel.jobs.data.storage.remote import RemotePath, upload
from evenkeel.jobs.inference.items import Items, find_tower_inputs, load_items
from evenkeel.jobs.inference.output import ROWS_PER_GROUP
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.inference.training_log import TrainingLog
from evenkeel.monitor.common.errors import InputError, writing_to
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.storage import atomic_write, write_record

if TYPE_CHECKING:
    from evenkeel.jobs.export.saved_model import Servable

EXPORT_FORMAT = 1
DESCRIPTION, ITEMS = "evenkeel.json", "items.parquet"
_GRAPH = "saved_model.pb"
_UPLOAD_ORDER = {DESCRIPTION: 0, _GRAPH: 2}
_EXPORT_FILES = {DESCRIPTION, ITEMS, _GRAPH, "fingerprint.pb", "variables", "assets", ".DS_Store"}


def export(
    run: TrainedRun,
    to: Location,
    *,
    force: bool = False,
    items: Location | None = None,
    settings: Sequence[str] = (),
) -> str:
    """Write the export, and return a message that says what it holds."""
    if run.state == "rejected" and not force:
        raise InputError(
            f"{run.folder.path} was rejected by its gates, which `evenkeel status` names. "
            "To export it all the same, pass --force."
        )
    _check_replaceable(to)
    catalogue = _load_items(run, items, settings)
    # TensorFlow must not be imported before the run has loaded it quietly.
    from evenkeel.jobs.export.saved_model import Servable

    with _replacing(to) as folder:
        folder.mkdir(parents=True)
        servable = Servable(run, folder.parent)
        servable.save(folder)
        if catalogue:
            _write_items(catalogue, folder / ITEMS)
        write_record(folder / DESCRIPTION, EXPORT_FORMAT, _describe_export(run, servable, catalogue))
        _check_replaceable(to)
    vectors = f", and the vectors of {counted(len(catalogue.names), 'item')}" if catalogue else ""
    return f"Wrote {to}: a SavedModel ({', '.join(servable.signatures)}){vectors}. {DESCRIPTION} lists its inputs."


@contextmanager
def _replacing(to: Location) -> Iterator[Path]:
    """Yield a local path to write the export to, which then takes the place of `to`."""
    if isinstance(to, Path):
        with writing_to(to), atomic_write(to.resolve(), durable=True) as folder:
            yield folder
        return
    with TemporaryDirectory(prefix="evenkeel-export-") as scratch, writing_to(Path(scratch)):
        yield (folder := Path(scratch) / "export")
        # A store cannot rename a folder. Without its graph a folder is no model, so that goes first and comes last.
        paths = sorted(
            filter(Path.is_file, folder.rglob("*")), key=lambda path: _UPLOAD_ORDER.get(path.name, 1)
        )
        files = {to / path.relative_to(folder).as_posix(): path for path in paths}
        stale = [path for path in _remote_files(to) if path not in files]
        upload(files, [to / _GRAPH, *stale])


def _remote_files(folder: RemotePath) -> Iterator[RemotePath]:
    for entry in list_folder(folder):
        yield from _remote_files(folder / entry.name) if entry.is_folder else [folder / entry.name]


def _load_items(run: TrainedRun, file: Location | None, settings: Sequence[str]) -> Items | None:
    if not (file or run.model.bundle.towers):
        return None
    with ExitStack() as stack:
        try:
            return load_items(run, TrainingLog(run, stack), find_tower_inputs(run, "item", file, settings))
        except InputError as error:
            if file:
                raise
            run.notify(f"The export has no {ITEMS}. {error}")
            return None


def _write_items(items: Items, path: Path) -> None:
    dim = items.vectors.shape[1]
    schema = pa.schema({"id": items.names.type, "vector": pa.list_(pa.float32(), dim)})
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for span in blocks(len(items.names), ROWS_PER_GROUP):
            vectors = pa.FixedSizeListArray.from_arrays(items.vectors[span].reshape(-1), dim)
            writer.write_table(pa.table([items.names[span], vectors], schema=schema))


def _describe_export(run: TrainedRun, servable: "Servable", items: Items | None) -> dict[str, Any]:
    specs = run.job.model.inputs()
    inputs: dict[str, dict[str, Any]] = {}
    for name, input_name in servable.raw.names.items():
        spec, column = specs[name], run.features.columns[name]
        inputs[input_name] = {"feature": name, "kind": spec.kind, "columns": list(column.sources)}
        inputs[input_name] |= {"separator": spec.separator} if spec.separator else {}
        inputs[input_name] |= {"max_length": run.layout.features[name].width} if column.kind == "ids" else {}
        inputs[input_name] |= {"history": spec.history.model_dump(), "columns": []} if spec.history else {}
        if weights := servable.raw.weight_names.get(name):
            inputs[input_name] |= {"columns": [column.name], "weights": weights}
            inputs[weights] = {"feature": name, "kind": "weights", "columns": [column.weights or column.name]}
    signatures = {
        name: {
            "inputs": _describe_tensors(function.structured_input_signature[0][0]),
            "outputs": _describe_tensors(function.structured_outputs),
        }
        for name, function in servable.signatures.items()
    }
    return {
        "run": {
            "name": run.job.name,
            "state": run.state,
            "step": run.choice.step,
            "checkpoint": run.choice.phrase,
        },
        "kind": run.job.model.kind,
        "classes": run.features.classes,
        "tasks": {
            name: task.model_dump(include={"loss", "given"})
            for name, task in run.job.model.task_specs().items()
        },
        "inputs": inputs,
        "signatures": signatures,
        "items": ITEMS if items else None,
    }


def _describe_tensors(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: {"dtype": t.dtype.name, "shape": t.shape.as_list()} for name, t in tensors.items()}


def _check_replaceable(to: Location) -> None:
    advice = "Name a new folder, an empty one, or an earlier export."
    try:
        if not (entry := find_entry(to)):
            return
        if not entry.is_folder:
            raise InputError(f"{to} is a file. {advice}")
        names = {own.name for own in list_folder(to)}
    except OSError as error:
        raise InputError(f"{to} cannot be used: {error.strerror}.") from None
    if isinstance(to, RemotePath):
        # An upload that was interrupted leaves files under hidden names.
        names = {name[1:].rsplit(".", 2)[0] if name.endswith(".partial") else name for name in names}
    if names and DESCRIPTION not in names:
        raise InputError(f"{to} is not an export, and holds {min(names)}. {advice}")
    if others := names - _EXPORT_FILES:
        raise InputError(
            f"{to} holds {min(others)}, which is no part of an export and would be lost. {advice}"
        )
    if isinstance(to, Path) and Path.cwd().is_relative_to(to.resolve()):
        raise InputError(
            f"{to} is the working directory, and an export replaces its folder. Name a folder in it."
        )
