"""Text is read right in every usual encoding, or refused or remarked on. It never becomes garbage unnoticed."""

import gzip
import json
import unicodedata
from typing import get_args

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from evenkeel.jobs.data import parsing
from evenkeel.jobs.data.artifacts.features import StoredFeatures, changed_vocabularies
from evenkeel.jobs.data.artifacts.read_options import ReadOptions
from evenkeel.jobs.data.cache.store import map_columns, write_columns
from evenkeel.jobs.data.dataset import Dataset
from evenkeel.jobs.data.files import DataFile
from evenkeel.jobs.data.readers import READERS
from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec import yaml_parser
from evenkeel.jobs.spec.data import Format
from evenkeel.jobs.spec.loading import load_stored_job
from evenkeel.launcher.cluster.hosts import read_hostfile
from evenkeel.monitor.common.errors import InputError
from support.common import train_here
from support.data import job_file, prepared, refusal, stored_run

CITY = {"city": "id"}
WESTERN = ["café", "Müller Straße", "niño José", "São ação", "blåbær Malmö", "€5", "“film” it\u2019s", "20°C"]
WESTERN += ["à emporter", "Thé à la menthe", "è", "Ñandú", "Größe Äpfel Öl"]
OTHERS = [
    ("gbk", "北京"),
    ("gbk", "上海 这个产品非常好"),
    ("shift_jis", "東京"),
    ("shift_jis", "これは良い映画です"),
    ("shift_jis", "100円"),
    ("big5", "台北 電腦"),
    ("euc_kr", "서울"),
    ("cp1251", "Москва"),
]


def csv_of(words, ascii_rows=2):
    return "label,city\n" + "0,paris\n" * ascii_rows + "".join(f"1,{word}\n" for word in words.split())


def cities(folder, content, **options):
    (folder / "rows.csv").write_bytes(content)
    return set(
        prepared(folder, CITY, {"files": "rows.csv", **options}).features.vocabulary("city").to_pylist()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("words", WESTERN)
def test_usual_encodings_are_detected(tmp_path, words, encoding):
    assert cities(tmp_path, csv_of(words).rstrip().encode(encoding)) == {"paris", *words.split()}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("ascii_rows", [8189, 8190, 300_000])
def test_the_first_accent_may_come_late_in_a_compressed_file(tmp_path, encoding, ascii_rows):
    content = gzip.compress(csv_of("Zoé déjà", ascii_rows).encode(encoding), 1)
    assert cities(tmp_path, content) == {"paris", "Zoé", "déjà"}


@pytest.mark.parametrize("padding", range(3))
def test_a_character_may_straddle_the_sample(tmp_path, padding):
    word = "x" * padding + "北京上海" * 20_000
    assert cities(tmp_path, csv_of(word).encode()) == {"paris", word}


@pytest.mark.parametrize("ascii_rows", [2, 30_000])
@pytest.mark.parametrize(("encoding", "words"), OTHERS)
def test_another_encoding_is_refused_or_remarked_until_it_is_named(
    tmp_path, caplog, encoding, words, ascii_rows
):
    content = csv_of(words, ascii_rows).encode(encoding)
    assert cities(tmp_path, content, encoding=encoding) == {"paris", *words.split()}
    assert not caplog.text
    try:
        cities(tmp_path, content)
    except InputError as error:
        assert "Set the source's `encoding`" in str(error)
    else:
        assert "rows.csv is not UTF-8" in caplog.text and "Set the source's `encoding`" in caplog.text


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis"])
def test_running_text_in_another_encoding_is_refused(tmp_path, encoding):
    words = (
        "这个产品非常好 我们今天去北京 价格有点贵"
        if encoding == "gbk"
        else "これは良い映画です 東京へ行きます"
    )
    (tmp_path / "rows.csv").write_bytes(csv_of(" ".join([words] * 50)).encode(encoding))
    assert "Set the source's `encoding`" in refusal(tmp_path, CITY)


@pytest.mark.parametrize(
    ("trained", "new", "word", "expected"),
    [
        ("gbk", "gbk", "北京", "gbk"),
        ("gbk", "ascii", "paris", "gbk"),
        ("gbk", "utf-8", "北京", None),
        ("cp1252", "utf-16", "café", None),
        ("utf-16", "ascii", "paris", None),
    ],
)
def test_a_new_file_inherits_the_encoding_only_where_it_can_fit(tmp_path, trained, new, word, expected):
    (tmp_path / "rows.csv").write_bytes(csv_of("rome").encode(trained))
    (tmp_path / "new.csv").write_bytes(csv_of(word).encode(new))
    job = load_job(job_file(tmp_path, CITY, {"files": "rows.csv", "encoding": trained}), [])
    assert ReadOptions(job, ["city"], {}).encoding_for(tmp_path / "new.csv") == expected


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_a_file_in_two_encodings_is_refused_with_the_line(tmp_path, encodings):
    first, second = csv_of("café") + "0,paris\n" * 30_000, "1,Müller\n"
    (tmp_path / "rows.csv").write_bytes(first.encode(encodings[0]) + second.encode(encodings[1]))
    assert "rows.csv, line 30005: this is " in refusal(tmp_path, CITY)


def test_marks_of_concatenated_files_are_no_part_of_an_id(tmp_path):
    content = "city,label\nparis,0\n".encode("utf-8-sig") + "paris,1\nrome,1".encode("utf-8-sig") + b"\x1a"
    assert cities(tmp_path, content) == {"paris", "rome"}


@pytest.mark.parametrize("read", [yaml_parser.read, read_hostfile])
def test_job_files_and_hostfiles_in_another_encoding_are_refused(tmp_path, read):
    (tmp_path / "file").write_bytes("node1 # 这是北京机房的第一台机器\n".encode("gbk"))
    with pytest.raises(InputError, match=r"Save the .* as UTF-8"):
        read(tmp_path / "file")


def test_every_format_of_the_job_file_has_a_reader():
    assert set(READERS) == set(get_args(Format))


def decompose(texts, form="NFC"):
    """What `utf8_normalize` does for NFC in PyArrow 18 to 25."""
    return pa.array([text and unicodedata.normalize("NFD", text) for text in texts.to_pylist()], pa.string())


def test_ids_are_composed_with_any_pyarrow(tmp_path, monkeypatch):
    monkeypatch.setattr(pc, "utf8_normalize", decompose)
    assert cities(tmp_path, csv_of("caf\xe9 cafe\u0301").encode()) == {"paris", "caf\xe9"}


@pytest.mark.parametrize(("words", "changes"), [("caf\xe9", 0), ("\xe9cu fez", 1)])
def test_a_vocabulary_that_was_stored_decomposed_keeps_its_rows(tmp_path, monkeypatch, words, changes):
    (tmp_path / "rows.csv").write_bytes(csv_of(words).encode())
    with monkeypatch.context() as old:
        old.setattr(parsing, "compose_accents", decompose)
        stored_run(tmp_path, CITY, cache="old-cache")
    folder = tmp_path / "run/features"
    as_released = pa.array(map_columns(folder / "vocabulary-0.arrow")["id"].to_pylist(), pa.string())
    write_columns(folder / "vocabulary-0.arrow", {"id": as_released})
    assert StoredFeatures(folder).vocabulary("city").to_pylist() == [*words.split(), "paris"]
    assert len(changed_vocabularies(folder, prepared(tmp_path, CITY).features)) == changes


def test_a_resume_is_refused_if_ids_would_move_to_other_rows(tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_bytes(csv_of("\xe9cu fez").encode())
    with monkeypatch.context() as old:
        old.setattr(parsing, "compose_accents", decompose)
        train_here(job_file(tmp_path, CITY, cache="old-cache"), tmp_path / "run", "train.max_steps=2")
    with pytest.raises(InputError, match="the ids of city were read differently"):
        train_here(job_file(tmp_path, CITY), tmp_path / "run", "train.max_steps=4")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_the_legacy_encoding_reads_the_usual_encodings(tmp_path, encoding):
    assert cities(tmp_path, csv_of("café").encode(encoding), encoding="legacy") == {"paris", "café"}


def test_a_run_from_before_detection_keeps_its_rows(tmp_path):
    content = (
        csv_of("café").encode() + "1,Müller\n".encode("cp1252") + "0,北京\n".encode("gbk") + b"0,a\x81\n"
    )
    (tmp_path / "rows.csv").write_bytes(content)
    (tmp_path / "vectors.txt").write_bytes("北京 1 2 3 4\n".encode("gbk"))
    features, run = {"city": {"kind": "id", "pretrained": "vectors.txt"}}, tmp_path / "run"
    assert "`encoding: legacy`" in refusal(tmp_path, features)
    legacy_job = job_file(tmp_path, features, {"files": "rows.csv", "encoding": "legacy"})
    straight = train_here(legacy_job, tmp_path / "straight", "train.max_steps=6")
    train_here(legacy_job, run, "train.max_steps=2")
    # Release 0.2.0 stored no encoding, and no word of how it decodes.
    identity = json.loads((run / "identity.json").read_text().replace('"legacy"', "null"))
    del identity["legacy_encoding"]
    (run / "identity.json").write_text(json.dumps(identity))
    (run / "job.yaml").write_text((run / "job.yaml").read_text().replace("encoding: legacy", ""))

    for steps in (4, 6):
        ids = Dataset(load_stored_job(run / "job.yaml")).features.vocabulary("city").to_pylist()
        assert set(ids) == {"paris", "café", "Müller", "±±¾©", "a\x81"}
        resumed = train_here(job_file(tmp_path, features), run, f"train.max_steps={steps}")
    assert resumed["weights_sha256"] == straight["weights_sha256"]

    options = ReadOptions(load_stored_job(run / "job.yaml"), ["city"], {})
    assert options.for_job_file(DataFile(tmp_path / "rows.csv")).encoding == "legacy"
    assert options.encoding_for(DataFile(tmp_path / "vectors.txt")) is None
