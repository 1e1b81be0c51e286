import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenkeel.jobs.job_file import load_job
from evenkeel.jobs.spec import yaml_parser
from evenkeel.jobs.spec.loading import job_as_stored, load_stored_job
from evenkeel.monitor.common.errors import InputError

JOB = """\
data:
  train: rows.csv
  validation: 0.2
model:
  kind: dssm
  user:
    user: id
  item:
    item: id
    price: {kind: number, normalize: log}
train:
  optimizer: {kind: adam, learning_rate: 1e-3}
"""


@pytest.fixture
def load(tmp_path):
    def loaded(text=JOB, *overrides):
        (tmp_path / "clicks.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(tmp_path / "clicks.yaml", overrides)

    return loaded


def complaint(load, *arguments):
    with pytest.raises(InputError) as caught:
        load(*arguments)
    return str(caught.value)


def test_defaults_numbers_and_paths(load, tmp_path):
    job = load()
    assert (job.name, job.train.optimizer.learning_rate) == ("clicks", 0.001)
    assert job.data.train[0].files == [str(tmp_path / "rows.csv")]


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ("validation", "validaton", "line 3: data.validaton: unknown key. Did you mean validation?"),
        (
            "normalize",
            "normalise",
            "line 10: model.item.price.normalise: unknown key. Did you mean normalize?",
        ),
        ("learning_rate", "lr", "line 12: train.optimizer.lr: unknown key. Did you mean learning_rate?"),
        ("model:", "modle:", "line 4: modle: unknown key. Did you mean model?"),
        ("kind: dssm", "kind: dsm", "kind should be one of"),
        ("user: id", "user: idd", "line 7: model.user.user: should be 'id', 'ids'"),
        ("  train: rows.csv\n", "", "the key train is missing"),
        ("0.2", "1", "line 3: data.validation: should be less than 1"),
        ("0.2", "{share: 0.1, by_time: t, by_group: g}", "either by_time or by_group"),
        ("0.2", "{by_time: t}", "say how much to hold out"),
        ("rows.csv", "{files: a, encoding: rot13}", "is not an encoding"),
        ("    item: id", "    price: id", "line 10: price is set twice, first on line 9"),
        ("  validation", "\tvalidation", "line 3: not valid YAML: indent with spaces"),
        ("1e-3", "1e-3, epsilon: 0", "epsilon must be above 0"),
        ("1e-3", "0.5, weight_decay: 2", "learning_rate times weight_decay is 1;"),
        ("1e-3", "1e999", "should be a finite number"),
        ("user: id", "user: {kind: id, table: price}", "those with a table are: item"),
        ("user: id", "user: {kind: id, table: item, hash_buckets: 9}", "set `hash_buckets` on item alone"),
        ("user: id", "user: {kind: id, normalize: log}", "`normalize` is for number and numbers"),
        ("normalize: log", "dim: 4", "`dim` is for ids"),
        ("normalize: log", "buckets: [2, 1]", "above the one before"),
    ],
)
def test_a_mistake_is_named_once_with_its_place(load, right, wrong, expected):
    message = complaint(load, JOB.replace(right, wrong))
    assert expected in message
    assert "\n" not in message


def test_overrides_reach_inside_shorthands(load, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    job = load(
        JOB,
        "train.optimizer.learning_rate=2e-3",
        "train.epochs=4",
        "model.layers=[8, 4]",
        "model.layers.1=2",
        "model.user.user.dim=5",
        "data.train=other.csv",
        "data.train.weight=2",
        "data.validation.by_time=day",
    )
    assert (job.train.optimizer.base_learning_rate, job.train.epochs, job.model.layers) == (0.002, 4, [8, 2])
    assert job.model.inputs()["user"].dim == 5
    assert (job.data.train[0].files, job.data.train[0].weight) == ([str(tmp_path / "here/other.csv")], 2)
    assert (job.data.validation.share, job.data.validation.by_time) == (0.2, "day")
    assert load(JOB, "data.validation={share: 0.1, by_group: user}").data.validation.by_group == "user"


@pytest.mark.parametrize("override", ["cluster.hostfile=hosts", "cluster={hostfile: hosts}"])
def test_a_hostfile_on_the_command_line_is_relative_to_the_working_directory(
    load, tmp_path, monkeypatch, override
):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert load(JOB, override).cluster.hostfile == str(tmp_path / "here/hosts")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.epoch=2", "--set: train.epoch: unknown key. Did you mean epochs?"),
        ("train.epochs=many", "--set: train.epochs: should be a valid integer"),
        ("train.epochs", "write it as KEY=VALUE"),
        ("train.epochs=[", "not valid YAML"),
        ("0=1", "unknown key"),
    ],
)
def test_an_invalid_override_is_named(load, override, expected):
    assert expected in complaint(load, JOB, override)


def test_variables(load, monkeypatch):
    text = JOB.replace("rows.csv", "${EVENKEEL_TEST_LOGS}/$${kept}.csv")
    assert "line 2: data.train: the variable EVENKEEL_TEST_LOGS is not set" in complaint(load, text)
    monkeypatch.setenv("EVENKEEL_TEST_LOGS", "0.3")
    assert load(JOB.replace("0.2", "${EVENKEEL_TEST_LOGS}")).data.validation.share == 0.3
    monkeypatch.setenv("EVENKEEL_TEST_LOGS", "/logs")
    assert load(text).data.train[0].files == ["/logs/${kept}.csv"]


@given(
    st.text(min_size=1, max_size=12) | st.sampled_from(["1e3", "007", "no", "1_000", "null", "${HOME}", "~"])
)
def test_the_stored_copy_reads_back_as_the_same_job(load, tmp_path, name):
    job = load(JOB, "data.validation={sets: {late: b.csv, early: a.csv}}", "model.user.user.missing=-1")
    job = job.model_copy(update={"name": name})
    (tmp_path / "stored.yaml").write_text(job_as_stored(job), encoding="utf-8")
    stored = load_stored_job(tmp_path / "stored.yaml")
    assert stored.model_dump() == job.model_dump()
    assert list(stored.data.validation.sets) == ["late", "early"]


def test_secrets_stay_out_of_the_stored_copy_and_of_errors(load):
    assert "s3cret" not in job_as_stored(load(JOB + "alerts: {webhook: 'http://127.0.0.1/s3cret'}"))
    assert "s3cret" not in complaint(load, JOB + "alerts: {webhook: s3cret}")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("é", "e\u0301"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \t\n"),
        lambda text: text.replace("  ", "\xa0\xa0"),
        lambda text: f"---\n{text}...\n",
    ],
)
def test_the_file_as_editors_save_it(load, saved):
    text = "name: café\n" + JOB
    assert load(saved(text)) == load(text)


@pytest.mark.parametrize(("text", "value"), [('""', ""), ("''", ""), ("", None), ("---\n# nothing", None)])
def test_an_empty_string_in_quotes_is_not_null(text, value):
    assert yaml_parser.parse(text, "--set name").value == value


_LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}x]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * (yaml_parser.MAX_BYTES + 1), "larger than 1 MB"),
        ("a: " + "[" * 100_000, "levels of nesting"),
        (_LAUGHS, "aliases included"),
        ("a: &a [*a]", "aliases included"),
        ("a: [" + "1," * 400_000 + "]", "100,000 values"),
    ],
    ids=["size", "nesting", "aliases", "cycle", "values"],
)
def test_limits(load, text, expected):
    assert expected in complaint(load, text)


@given(st.integers(0, len(JOB)), st.integers(0, 12), st.text(":-[]{},&*!|>'\"%@`#?<= \n\t0.e$", max_size=6))
def test_any_edit_gives_a_job_or_a_message(load, at, cut, inserted):
    try:
        assert load(JOB[:at] + inserted + JOB[at + cut :]).model.inputs()
    except InputError as error:
        assert "clicks.yaml" in str(error) or "rows.csv" in str(error)
