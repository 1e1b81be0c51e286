"""The folder of an export, which appears whole or not at all."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from evenkeel.jobs.inference.items import Items, items_of
from evenkeel.jobs.inference.output import write_parquet
from evenkeel.jobs.inference.reading import source_of
from evenkeel.jobs.inference.trained_run import TrainedRun
from evenkeel.jobs.inference.training_log import TrainingLog
from evenkeel.jobs.spec.models import DssmSpec
from evenkeel.monitor.common.errors import InputError
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.storage import atomic_write, write_record

if TYPE_CHECKING:
    from evenkeel.jobs.export.saved_model import Servable

EXPORT_FORMAT = 1
DESCRIPTION, ITEMS = "evenkeel.json", "items.parquet"
_OWN_NAMES = {DESCRIPTION, ITEMS, "saved_model.pb", "fingerprint.pb", "variables", "assets", ".DS_Store"}
_ITEMS_AT_ONCE = 1 << 16


def export(
    run: TrainedRun, to: Path, *, force: bool = False, items: Path | None = None, settings: Sequence[str] = ()
) -> str:
    """Returns what it wrote, in words."""
    if run.state == "rejected" and not force:
        raise InputError(
            f"{run.folder.path} was rejected by its gates, which `evenkeel status` names. "
            "To export it all the same, pass --force."
        )
    _refuse_other_folder(to)
    catalogue = _items(run, items, settings)
    run.model  # noqa: B018 (imports TensorFlow quietly)
    from evenkeel.jobs.export.saved_model import Servable

    servable = Servable(run)
    with _replacing(to) as folder:
        servable.save(folder)
        if catalogue:
            _write_items(catalogue, folder / ITEMS)
        write_record(folder / DESCRIPTION, EXPORT_FORMAT, _description(run, servable, catalogue))
    vectors = f", and the vectors of {counted(len(catalogue.names), 'item')}" if catalogue else ""
    return f"Wrote {to}: a SavedModel ({', '.join(servable.signatures)}){vectors}. {DESCRIPTION} lists its inputs."


def _items(run: TrainedRun, file: Path | None, settings: Sequence[str]) -> Items | None:
    spec = run.job.model
    if not isinstance(spec, DssmSpec):
        if file:
            raise InputError(f"--items is for dssm models, and this is a {spec.kind} model.")
        return None
    with ExitStack() as stack:
        log = TrainingLog(run, spec, stack)
        if file:
            return items_of(
                run,
                spec,
                log,
                source_of(run, file, settings, run.features.columns[spec.item_key_feature].name),
            )
        try:
            return items_of(run, spec, log, None)
        except InputError as error:
            run.say(f"The export has no {ITEMS}. {error}")
            return None


def _write_items(items: Items, path: Path) -> None:
    vectors = pa.FixedSizeListArray.from_arrays(items.vectors.reshape(-1), items.vectors.shape[1])
    table = pa.table({"id": items.shown, "vector": vectors})
    with path.open("wb") as file:
        write_parquet(
            (table.slice(start, _ITEMS_AT_ONCE) for start in range(0, len(table), _ITEMS_AT_ONCE)), file
        )


def _description(run: TrainedRun, servable: "Servable", items: Items | None) -> dict[str, Any]:
    specs = run.job.model.inputs()
    inputs: dict[str, dict[str, Any]] = {}
    for name, own in servable.raw.names.items():
        spec, column = specs[name], run.features.columns[name]
        inputs[own] = {"feature": name, "kind": spec.kind, "columns": list(column.sources)}
        inputs[own] |= {"separator": spec.separator} if spec.separator else {}
        inputs[own] |= {"max_length": run.layout.features[name].width} if column.kind == "ids" else {}
        inputs[own] |= {"history": spec.history.model_dump(), "columns": []} if spec.history else {}
    signatures = {
        name: {
            "inputs": _tensors(function.structured_input_signature[0][0]),
            "outputs": _tensors(function.structured_outputs),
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
        "inputs": inputs,
        "signatures": signatures,
        "items": ITEMS if items else None,
    }


def _tensors(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: {"dtype": own.dtype.name, "shape": own.shape.as_list()} for name, own in tensors.items()}


def _refuse_other_folder(to: Path) -> None:
    advice = "Name a new folder, an empty one, or an earlier export."
    try:
        if not to.exists():
            return
        if not to.is_dir():
            raise InputError(f"{to} is a file. {advice}")
        names = {path.name for path in to.iterdir()}
    except OSError as error:
        raise InputError(f"{to} cannot be used: {error.strerror}.") from None
    if names and DESCRIPTION not in names:
        raise InputError(f"{to} is not an export, and holds {min(names)}. {advice}")
    if others := names - _OWN_NAMES:
        raise InputError(
            f"{to} holds {min(others)}, which is no part of an export and would be lost. {advice}"
        )
    if Path.cwd().is_relative_to(to.resolve()):
        raise InputError(
            f"{to} is the working directory, and an export replaces its folder. Name a folder in it."
        )


@contextmanager
def _replacing(to: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `to` once it is complete."""
    try:
        with atomic_write(to.resolve(), durable=True) as partial:
            partial.mkdir(parents=True)
            yield partial
            _refuse_other_folder(to)
    except OSError as error:
        raise InputError(f"{to} cannot be written: {error.strerror or error}.") from None
