"""The five commands on small runs of every kind. One file, since a worker trains each run once for all."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from evenkeel.jobs.inference import trained_run
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Ended, Launched
from evenkeel.monitor.journal.writer import Journal
from support.common import evenkeel, summary_of
from support.compatibility import RELEASED, unpacked
from support.inference import THINGS, Runs, answer_to, command, read_rows, write_rows


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("serving"))


@pytest.fixture
def moved(runs, tmp_path):
    """A copy of a run, none of whose files of data exist any more."""

    def copy(name):
        run = Path(shutil.copytree(runs[name], tmp_path / "moved"))
        for file in ("job.yaml", "identity.json"):
            (run / file).write_text(
                (run / file).read_text().replace(str(runs.folder), str(tmp_path / "gone"))
            )
        return run

    return copy


def note(run, event):
    journal = Journal(RunFolder(run))
    journal.publish(event)
    journal.close()


@pytest.mark.parametrize("name", ["dssm", "retrieval", "topics", "binary", "language"])
def test_evaluate_gives_the_metrics_of_training(runs, name, tmp_path):
    # A copy, of which the job says nothing.
    file = shutil.copy(runs.folder / ("more.txt" if name == "language" else "held.csv"), tmp_path)
    found = json.loads(command("evaluate", runs[name], file, "--json").out)
    assert found["metrics"] == pytest.approx(summary_of(runs[name])["metrics"]["validation"], abs=1e-6)
    assert found["step"] == 120


def test_predictions_add_up_to_the_confusion_matrix(runs):
    held = runs.folder / "held.csv"
    done = command("predict", runs["topics"], held, "--keep", "topic")
    assert all(row["label"] == row["topic"] for row in done.rows)
    assert {row["label"] for row in done.rows} == {"sport", "'=money", "-1"}
    logloss = summary_of(runs["topics"])["metrics"]["validation"]["logloss"]
    assert -np.log(done.numbers("probability")).mean() == pytest.approx(logloss, abs=1e-6)
    sports = sum(row["label"] == "sport" for row in done.rows)
    assert command("evaluate", runs["topics"], held).out.splitlines()[-1].split() == [
        "sport",
        "0",
        "0",
        str(sports),
    ]


@pytest.mark.long
def test_the_real_command_is_quiet_and_needs_no_mpi_and_no_training_file(runs, moved, tmp_path):
    run, odd = moved("custom"), runs.folder / "odd.csv"
    (tmp_path / "mpi4py.py").write_text("raise ImportError")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    environment["PYTHONPATH"] = f"{tmp_path}:{environment.get('PYTHONPATH', '')}"
    done = evenkeel("predict", run, odd, env=environment)
    assert done.stdout == runs.predicted("custom").out
    assert done.stderr.splitlines() == [
        f"Using the last good checkpoint (step 120) of {run}.",
        "1 finding in the input, so the results may be wrong:",
        "  outlier: price: 1,000,000 in odd.csv, line 6; ordinary values lie from 0.0733 to 12",
        "the model's file is loaded",
        "Wrote 28 rows. `probability` is that of the class 1.",
        "In 4 rows, user is missing or an id that the model does not know.",
    ]


def test_other_formats_and_a_lost_side_table_change_nothing(runs, moved, tmp_path):
    run, rows = moved("dssm"), [dict(reversed(row.items())) for row in read_rows(runs.folder / "odd.csv")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    write_rows(tmp_path / "rows.txt", rows, header=False, delimiter=";")
    expected = runs.predicted("dssm")
    done = command("predict", run, tmp_path / "rows.txt", "--read", f"columns={','.join(rows[0])}")
    assert done.out == expected.out
    assert "items.csv is gone, so the run's copy of it is joined" in done.err
    command(
        "predict", run, tmp_path / "rows.parquet", "-o", tmp_path / "out.parquet", "--keep", "userId,time"
    )
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.column_names == ["userId", "time", "probability", "problem"]
    assert table["userId"].to_pylist() == [row["userId"] for row in rows]
    np.testing.assert_array_equal(table["probability"], expected.numbers("probability").astype(np.float32))


def test_a_file_without_a_header_borrows_only_columns_that_fit(runs, moved, tmp_path):
    run, rows = moved("topics"), read_rows(runs.folder / "odd.csv")[2:]
    job = yaml.safe_load((run / "job.yaml").read_text())
    job["data"]["train"][0]["columns"] = ["topic", "time", "note"]
    (run / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))

    def predicted(*columns, status=0):
        file = write_rows(
            tmp_path / "rows.tsv", [{c: row[c] for c in columns} for row in rows], False, delimiter="\t"
        )
        return command("predict", run, file, status=status)

    expected = runs.predicted("topics").rows[2:]
    assert predicted("topic", "time", "note").rows == predicted("time", "note").rows == expected
    assert "--read columns=" in predicted("time", status=2).err


def test_an_unusable_row_keeps_its_place(runs, tmp_path):
    lines = ["userId,tags,price,problem", "1,c,2,a", "1,c,cheap,b", "1,c,2,c,extra", "1,c,-4,d", "1,c,2,=1+1"]
    (tmp_path / "rows.csv").write_text("\n".join(lines) + "\n")
    done = command("predict", runs["custom"], tmp_path / "rows.csv", "--keep", "*")
    assert [row["problem"] for row in done.rows] == [
        "",
        "line 3, column price: 'cheap' is not a finite number",
        "line 4 has 5 fields, and the header has 4",
        "the model gives NaN or infinity",
        "",
    ]
    first, *unusable, last = (row["probability"] for row in done.rows)
    assert (unusable, last) == ([""] * 3, first) and 0 < float(first) < 1
    assert [(row["price"], row["input_problem"]) for row in done.rows[3:]] == [("-4", "d"), ("2", "'=1+1")]
    assert "3 rows could not be used" in done.err


def test_a_folder_of_text_files_and_a_file_of_lines(runs, tmp_path):
    (tmp_path / "in" / "old").mkdir(parents=True)
    (tmp_path / "in" / "b.txt").write_bytes("What a GOAL,\r\nteam!".encode("utf-16"))
    (tmp_path / "in" / "old" / "a").write_text("rain and wind")
    (tmp_path / "in" / "c.png").write_bytes(b"\x89PNG\0\0\0")
    (tmp_path / "in" / ".DS_Store").write_text("goal")
    for _ in range(2):
        command("predict", runs["topics"], tmp_path / "in", "-o", tmp_path / "in" / "out.csv")
    rows = read_rows(tmp_path / "in" / "out.csv")
    assert [(row["file"], row["label"]) for row in rows] == [
        ("b.txt", "sport"),
        ("c.png", ""),
        ("old/a", "-1"),
    ]
    assert "c.png is an image" in rows[1]["problem"]
    (tmp_path / "lines.txt").write_text("What a GOAL, team!\nrain and wind\n")
    lines = command("predict", runs["topics"], tmp_path / "lines.txt").rows
    assert [row["probability"] for row in lines] == [row["probability"] for row in rows[::2]]


def test_the_output_never_replaces_an_input_or_is_left_half_written(runs, tmp_path):
    file, out = Path(shutil.copy(runs.folder / "odd.csv", tmp_path)), tmp_path / "out.csv"
    (tmp_path / "link.csv").symlink_to(file)
    for to, message in (
        (tmp_path / "link.csv", "is the input"),
        (runs.folder / "log.csv", "belongs to the run"),
    ):
        before = to.read_bytes()
        assert message in command("predict", runs["topics"], file, "-o", to, status=2).err
        assert to.read_bytes() == before
    out.write_text("earlier")
    assert (
        "no column nope"
        in command("predict", runs["topics"], file, "-o", out, "--keep", "nope", status=2).err
    )
    assert out.read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.csv", "odd.csv", "out.csv"]


@pytest.mark.parametrize("release", RELEASED, ids=lambda release: release.name)
def test_a_released_run_predicts_what_its_own_version_did(release, tmp_path):
    folder = unpacked(release, tmp_path)
    expected = json.loads((folder / "predictions.json").read_text())
    for which, flags in (("last", []), ("best", ["--best"])):
        done = command("predict", folder / "run", folder / "new_rows.csv", *flags)
        np.testing.assert_allclose(done.numbers("probability"), expected[which], atol=1e-6)
        assert done.err.startswith(f"Using the {which}")


def test_a_live_run_may_prune_the_checkpoint_that_was_chosen(runs, moved, monkeypatch):
    run, real = moved("topics"), trained_run.choose_checkpoint
    checkpoints = CheckpointDirectory(run / "checkpoints")
    note(run, Launched(name="topics", ranks=1, engine="mpi"))
    (checkpoints.path(120) / "good").unlink()

    def choose_and_train_on(folder, best):
        choice = real(folder, best=best)
        checkpoints.mark_good(120)
        checkpoints.remove(80)
        return choice

    monkeypatch.setattr(trained_run, "choose_checkpoint", choose_and_train_on)
    with RunFolder(run).held():
        done = command("predict", run, runs.folder / "odd.csv")
    assert f"(step 120) of {run}, which is still training" in done.err
    assert done.out == runs.predicted("topics").out


def test_a_run_without_an_intact_model_is_refused(runs, moved):
    run, odd = moved("topics"), runs.folder / "odd.csv"
    tensors = run / "checkpoints" / "step-00000120" / "state.safetensors"
    content = bytearray(tensors.read_bytes())
    size = int.from_bytes(content[:8], "little")
    content[8 + size + json.loads(content[8 : 8 + size])["weights/table/note"]["data_offsets"][0]] ^= 1
    tensors.unlink()
    tensors.write_bytes(content)
    assert "the checksum of weights/table/note does not match" in command("predict", run, odd, status=2).err
    for mark in run.glob("checkpoints/*/good"):
        mark.unlink()
    assert "no checkpoint after step 0 is good" in command("evaluate", run, odd, status=2).err
    (run / "job.yaml").unlink()
    assert "is the run of a script" in command("generate", run, status=2).err


def test_recommendations_are_the_best_predictions_among_unseen_items(runs, tmp_path):
    run, log = runs["retrieval"], read_rows(runs.folder / "log.csv")
    pairs = write_rows(tmp_path / "pairs.csv", [{"userId": "5", "item": f"i{n}"} for n in range(12)])
    predicted = command("predict", run, pairs)
    assert "rank by `score`" in predicted.err
    scores = predicted.numbers("score")
    ranked = [f"i{n}" for n in np.argsort(-scores)]

    done = command("recommend", run, "--user", "5", "--user", "stranger", "-k", 3, "--keep", "title")
    assert [(row["user"], row["rank"], row["item"]) for row in done.rows[:3]] == [
        ("5", str(n + 1), item) for n, item in enumerate(ranked[:3])
    ]
    np.testing.assert_allclose(done.numbers("score")[:3], np.sort(scores)[:-4:-1], atol=1e-5)
    assert all(row["title"].startswith(f"Film {row['item'][1:]},") for row in done.rows)
    assert [row["note"] for row in done.rows] == [""] * 3 + ["the user is unknown to the model"] * 3
    assert "does not know 1 user" in done.err

    (tmp_path / "users.txt").write_text("16\n5.0\n")
    unseen = [item for item in ranked if not any((r["userId"], r["item"]) == ("5", item) for r in log)]
    done = command("recommend", run, "--users", tmp_path / "users.txt", "--exclude-seen", "-k", 99)
    assert 0 < len(unseen) < 12
    assert [row["item"] for row in done.rows] == ["", *unseen]
    assert done.rows[0]["note"] == "the user has seen every item"
    assert "a remark on 1 user:" in done.err and done.rows[0]["note"] in done.err


def test_features_that_are_not_given_come_from_the_last_rows_of_the_log(runs, tmp_path):
    log = read_rows(runs.folder / "log.csv")
    done = command("recommend", runs["dssm"], "--user", "3", "--feature", "age=99", "-k", 1)
    user = [row for row in log if row["userId"] == "3"][-1] | {"age": "99", "time": "9999"}
    item = [row for row in log if row["item"] == done.rows[0]["item"]][-1]
    row = write_rows(tmp_path / "row.csv", [user | {name: item[name] for name in ("item", "price", "tags")}])
    expected = command("predict", runs["dssm"], row).numbers("probability")
    np.testing.assert_allclose(1 / (1 + np.exp(-done.numbers("score"))), expected, atol=1e-6)


def test_a_question_gets_its_whole_answer_from_a_sheet(runs, tmp_path):
    queries = [word for thing in THINGS for word in ("--query", f"Trouble with my {thing.upper()}")]
    rows = command("recommend", runs["faq"], *queries, "-k", 1).rows
    assert [row["item"] for row in rows] == [f"'{answer_to(thing)}" for thing in THINGS]
    book = openpyxl.Workbook()
    for row in (["Response"], ["Ask for a refund."], ["Unplug the printer."], ["Ask for a refund."]):
        book.active.append(row)
    book.save(tmp_path / "new.xlsx")
    rows = command("recommend", runs["faq"], "--query", "printer?", "--items", tmp_path / "new.xlsx").rows
    assert [row["item"] for row in rows] == ["Unplug the printer.", "Ask for a refund."]


def test_without_the_log_and_a_stored_catalogue_each_command_says_what_it_needs(runs, moved, tmp_path):
    run = moved("retrieval")
    (run / "features" / "catalogue.json").unlink()
    assert "pass --items FILE" in command("recommend", run, "--user", 1, status=2).err
    assert len(command("recommend", run, "--user", 1, "--items", runs.folder / "items.csv").rows) == 10
    assert "restore those" in command("evaluate", run, runs.folder / "held.csv", status=2).err


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("topics", ["recommend", "--user", 1], "this is a classifier model"),
        ("topics", ["generate"], "this is a classifier model"),
        ("faq", ["recommend", "--user", 1], "pass --query"),
        ("faq", ["recommend"], "Say for whom"),
        ("dssm", ["recommend", "--feature", "agee=3"], "The user's features are: userId, home city, age"),
        ("dssm", ["recommend", "--user", 1, "--feature", "age=old"], "age: 'old' is not a finite number"),
        ("dssm", ["predict", "nowhere.csv"], "nowhere.csv does not exist"),
        ("dssm", ["predict", "nowhere.csv", "--read", "shet=1"], "sheet"),
        ("seq2seq", ["generate"], "--prompt TEXT"),
        ("language", ["generate", "--temperature", "nan"], "--temperature"),
    ],
)
def test_a_mistake_is_exit_2(runs, name, arguments, message):
    assert message in command(arguments[0], runs[name], *arguments[1:], status=2).err


def test_a_language_model_writes_beyond_its_window(runs):
    def text(*flags):
        return command("generate", runs["language"], "--length", 60, *flags).out

    prompt = "the cat sat on a mat.\nthe c"
    greedy = text("--prompt", prompt, "--temperature", 0)
    assert greedy == ("the cat sat on a mat.\n" * 4)[: len(prompt) + 60] + "\n"
    assert text("--prompt", prompt, "--temperature", 99, "--top-k", 1) == greedy
    wild = [text("--temperature", 99, "--seed", seed) for seed in (1, 1, 2)]
    assert wild[0] == wild[1] != wild[2]
    # Padding and the unknown token would each be drawn several times.
    assert len(wild[0]) == 61 and set(wild[0] + wild[2]) <= set(prompt)


def test_seq2seq_answers_prompts_and_files(runs, tmp_path):
    assert command("generate", runs["seq2seq"], "--prompt", "abc", "--prompt", "b").out == "ABC\nB\n"
    (tmp_path / "inputs.txt").write_text("ca\nbb\n")
    for file in (tmp_path / "inputs.txt", shutil.copy(runs.folder / "pairs-held.tsv", tmp_path)):
        rows = command("generate", runs["seq2seq"], "--prompts", file).rows
        assert [row["prompt"] for row in rows] == [
            line.split()[0] for line in Path(file).read_text().splitlines()
        ]
        assert all(row["text"] == row["prompt"].upper() for row in rows)


def test_an_export_replaces_only_an_export_and_only_whole(runs, moved, tmp_path, monkeypatch):
    run, to = moved("retrieval"), tmp_path / "models" / "1"
    note(run, Ended(state="rejected", exit_status=5, message="a gate failed"))
    assert "--force" in command("export", run, "-o", to, status=2).err
    assert "is not an export" in command("export", run, "-o", run, "--force", status=2).err
    assert not to.parent.exists()

    (run / "features" / "catalogue.json").unlink()
    assert "would not be whole" in command("export", run, "-o", to, "--force", status=2).err
    assert not to.exists()
    assert "is partial" in command("export", run, "-o", to, "--force", "--allow-partial").err
    first = (to / "evenkeel.json").read_text()
    assert json.loads(first)["run"]["state"] == "rejected"

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("evenkeel.jobs.export.folder.write_record", full_disk)
        assert "No space left" in command("export", runs["retrieval"], "-o", to, status=2).err
    assert ((to / "evenkeel.json").read_text(), (to / "items.parquet").exists()) == (first, False)
    command("export", runs["retrieval"], "-o", to)
    assert (to / "items.parquet").exists() and list(to.parent.iterdir()) == [to]
    (to / "notes.txt").touch()
    assert "notes.txt, which is not part" in command("export", runs["retrieval"], "-o", to, status=2).err
