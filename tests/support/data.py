"""One table, written in every format, and a short way from files to prepared rows."""

import csv
import io
import json
import os
import struct
from pathlib import Path

import google_crc32c
import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet
import pytest
import yaml

from evenkeel.jobs.data.artifacts.features import StoredFeatures
from evenkeel.jobs.data.artifacts.inputs import file_inputs
from evenkeel.jobs.data.artifacts.new_rows import model_columns, new_rows
from evenkeel.jobs.data.artifacts.read_options import ReadOptions
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.readers import reader_for
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec.data import Files
from evenkeel.monitor.common.errors import InputError
from support.common import ROOT

FEATURES = {"user": "id", "item": "id", "seen": "ids", "price": "number", "shape": "numbers"}


def table(rows=40, seed=0):
    random = np.random.default_rng(seed)
    return {
        "user": [f"u{n}" for n in random.integers(7, size=rows)],
        "item": random.integers(10, 20, size=rows).tolist(),
        "seen": [[f"s{n}" for n in random.integers(9, size=random.integers(4))] for _ in range(rows)],
        "price": (random.integers(1, 9000, size=rows) / 4).tolist(),
        "shape": (random.integers(-99, 99, size=(rows, 2)) / 4).tolist(),
        "label": random.integers(2, size=rows).tolist(),
    }


def job_file(folder, features=FEATURES, train="rows.csv", model=None, **data):
    """Both towers get all the features. Nothing is held out unless `validation` says so."""
    model = model or {"kind": "dssm", "user": features, "item": features, "embedding_dim": 4, "layers": [4]}
    content = {"data": {"train": train, "validation": 0, **data}, "model": model}
    (folder / "job.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return folder / "job.yaml"


def prepared(folder, *arguments, **options):
    return Dataset(load_job(job_file(folder, *arguments, **options)))


def classifier(features, **options):
    return {"kind": "classifier", "features": features, **options}


def stored_run(folder, *arguments, **options):
    """The job, its data, and its features as a run folder keeps them."""
    job = load_job(job_file(folder, *arguments, **options))
    data = Dataset(job)
    (folder / "run").mkdir()
    data.store_features(folder / "run" / "features")
    return job, data, StoredFeatures(folder / "run" / "features")


def open_new(job, stored, path):
    return new_rows(stored, job, file_inputs(path, ReadOptions(job, model_columns(stored, job), {})))


def decoded(data, name, rows=None):
    """Each row's list of ids or tokens, with `?` for the unknown one."""
    known = ["", "?", *data.features.vocabulary(data.layout.features[name].table).to_pylist()]
    return [[known[row] for row in ids if row] for ids in cells(data, name, rows)]


def public_data(name):
    folder = Path(os.environ.get("EVENKEEL_TEST_DATA") or ROOT.parent / "shared" / "data") / name
    if not folder.is_dir():
        pytest.skip(f"{name} is not there; set EVENKEEL_TEST_DATA to the folder that holds it")
    return folder


def refusal(folder, *arguments, **options):
    with pytest.raises(InputError) as caught:
        prepared(folder, *arguments, **options)
    return str(caught.value)


def training_rows(data):
    keys = data.order.split.kept_rows(np.arange(data.order.split.kept))
    return data.train.read(keys).without(data.train.masked_keys)


def validation_rows(data, name="validation"):
    own = data.validation[name]
    return own.rows.read(own.keys(np.arange(own.size))).without(own.rows.masked_keys)


def contents(data):
    """All that training sees, as plain values."""
    rows = training_rows(data)
    arrays = {name: getattr(rows, name).tolist() for name in ("ids", "numbers", "labels", "weights")}
    return {"features": data.layout.features, "quarantined": data.invalid_rows, **arrays}


def cells(data, name, rows=None):
    found = (rows or training_rows(data)).cells(data.layout, name)
    return (found if data.layout.features[name].kind in ("ids", "numbers") else found[:, 0]).tolist()


def read_raw(path, wanted=None, **options):
    """What a file's reader yields, as plain values: the columns, the rows' lines and the malformed lines."""
    source = Files(files=[str(path)], **options)
    reader = reader_for(path, source)
    wanted = wanted or reader.columns(path, source, [])
    chunks = list(reader.read(path, source, wanted))
    columns = {name: [cell for own in chunks for cell in own.columns[name].to_pylist()] for name in wanted}
    lines = [line for own in chunks for line in own.lines.tolist()]
    return columns, lines, {line: why for own in chunks for line, why in own.malformed.items()}


def records_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _joined(cell):
    return "|".join(map(str, cell)) if isinstance(cell, list) else cell


def csv_text(columns, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerows(
        [list(columns), *([_joined(cell) for cell in row.values()] for row in records_of(columns))]
    )
    return text.getvalue()


def write_csv(path, columns):
    path.write_text(csv_text(columns), encoding="utf-8")


def write_parquet(path, columns):
    pyarrow.parquet.write_table(pa.table(columns), path, row_group_size=16, write_page_checksum=True)


def write_jsonl(path, columns):
    path.write_text("".join(json.dumps(record) + "\n" for record in records_of(columns)))


def write_slots(path, columns):
    lines = (
        " ".join(f"{name}:{item}" for name, cell in record.items() for item in _as_list(cell))
        for record in records_of(columns)
    )
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_excel(path, columns):
    book = openpyxl.Workbook()
    for row in [list(columns), *(map(_joined, record.values()) for record in records_of(columns))]:
        book.active.append(list(row))
    book.save(path)


def write_hdf5(path, columns, group="events"):
    with h5py.File(path, "a" if group != "events" else "w") as file:
        for name, values in columns.items():
            is_text = any(isinstance(item, str) for cell in values for item in _as_list(cell))
            stored = np.array([_joined(cell) for cell in values], h5py.string_dtype()) if is_text else values
            file[f"{group}/{name}"] = stored


def write_tfrecord(path, columns):
    """By hand, so that the reader is not tested against itself. Another test has TensorFlow write one."""
    path.write_bytes(b"".join(framed(example(record)) for record in records_of(columns)))


def example(record):
    return _field(1, b"".join(_entry(name, _feature(cell)) for name, cell in record.items()))


def sequence_example(context, feature_lists):
    entries = (
        _entry(name, b"".join(_field(1, _feature(step)) for step in steps))
        for name, steps in feature_lists.items()
    )
    return example(context) + _field(2, b"".join(entries))


def _entry(name, value):
    return _field(1, _field(1, name.encode()) + _field(2, value))


def framed(payload):
    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


def _feature(cell):
    items = _as_list(cell)
    if all(isinstance(item, str | bytes) for item in items):
        return _field(1, b"".join(_field(1, own.encode() if isinstance(own, str) else own) for own in items))
    if all(isinstance(item, int) for item in items):
        return _field(3, _field(1, b"".join(_varint(item % 2**64) for item in items)))
    return _field(2, _field(1, struct.pack(f"<{len(items)}f", *items)))


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _as_list(cell):
    return cell if isinstance(cell, list) else [] if cell is None else [cell]


def compressed(write, codec):
    def write_compressed(path, columns):
        write(path, columns)
        path.write_bytes(pa.compress(path.read_bytes(), codec, asbytes=True))

    return write_compressed


# By file name. A name without a telling suffix leaves the format to be found from the content.
WRITERS = {
    "rows.csv": write_csv,
    "rows.tsv": lambda path, columns: path.write_text(csv_text(columns, delimiter="\t"), encoding="utf-8"),
    "rows.csv.gz": compressed(write_csv, "gzip"),
    "rows.csv.zst": compressed(write_csv, "zstd"),
    "rows.parquet": write_parquet,
    "orc-000000_0": lambda path, columns: pyarrow.orc.write_table(pa.table(columns), path),
    "rows.feather": lambda path, columns: pyarrow.feather.write_feather(
        pa.table(columns), path, chunksize=16
    ),
    "rows.jsonl": write_jsonl,
    "json-part-0.gz": compressed(write_jsonl, "gzip"),
    "rows.tfrecord": write_tfrecord,
    "examples-00000-of-00001": compressed(write_tfrecord, "gzip"),
    "rows.h5": write_hdf5,
    "rows.xlsx": write_excel,
    "part-0": write_slots,
}
