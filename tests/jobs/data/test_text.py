"""Text features, and running text cut into windows."""

import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from evenkeel.jobs.data.cache import text_windows
from evenkeel.jobs.data.text.tokenizer import Tokenizer
from support.data import (
    WRITERS,
    cells,
    classifier,
    contents,
    decoded,
    prepared,
    public_data,
    refusal,
    training_rows,
    write_csv,
)

TOKENIZERS = [
    Tokenizer("words"),
    Tokenizer("words", lowercase=False, keeps_lines=True),
    Tokenizer("characters"),
    Tokenizer("characters", lowercase=False, keeps_lines=True),
    Tokenizer("trigrams"),
]
ODD = [
    "",
    " ",
    "İstanbul ΟΔΟΣ",
    "a\0B\x1fc",
    "我爱ML\u3007\u3007",
    "한국어 é e\u0301",
    "👍🏽!",
    "a\r\n\tb \n",
    "\u0301",
]


def nfc(tokens):
    return [unicodedata.normalize("NFC", token) for token in tokens]


@pytest.mark.parametrize(
    ("tokens", "text", "expected"),
    [
        ("words", " Don't pay $3.50...\n", "don ' t pay $ 3 . 50 . . ."),
        ("words", "我爱ML。Café\u00a0한국어👍🏽", "我 爱 ml 。 café 한국어 👍🏽"),
        ("characters", " Né한 ", "n é 한"),
        ("trigrams", "Good a", "#go goo ood od# #a#"),
    ],
)
def test_tokens_worked_by_hand(tokens, text, expected):
    for form in ("NFC", "NFD"):
        assert nfc(Tokenizer(tokens).split(unicodedata.normalize(form, text))) == expected.split()


@pytest.mark.parametrize("tokenizer", TOKENIZERS[:2] + TOKENIZERS[3:])
def test_ordinary_text_is_joined_as_it_was(tokenizer):
    for text in ("i don't know (yet), café-goer!", "我爱你。"):
        assert tokenizer.join(tokenizer.split(text)) == text


@pytest.fixture(scope="module", params=TOKENIZERS, ids=str)
def both(request):
    import tensorflow as tf

    from evenkeel.jobs.data.text import tf_tokenizer

    signature = [tf.TensorSpec([None], tf.string)]
    graph = tf.function(lambda texts: tf_tokenizer.tokenize(request.param, texts), input_signature=signature)
    return request.param, graph


@given(texts=st.lists(st.text() | st.lists(st.sampled_from(ODD)).map("".join), min_size=1, max_size=6))
@example(texts=ODD)
@example(texts=[""])
@example(texts=["".join(map(chr, range(start, start + 0x800))) for start in (0, 0x1800, 0xA000, 0x10800)])
def test_tensorflow_gives_the_same_tokens(both, texts):
    tokenizer, graph = both
    tokens, rows = tokenizer.tokenize(pa.array(texts))
    expected = [tokens.filter(rows == row).to_pylist() for row in range(len(texts))]
    assert [[token.decode() for token in row] for row in graph(texts).to_list()] == expected


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "part-0"])
def test_a_text_is_never_a_number_or_a_missing_value(tmp_path, name):
    WRITERS[name](tmp_path / name, {"t": ["None", "1.0", "", "N/A, 007"], "label": [0, 1, 0, 1]})
    data = prepared(tmp_path, {"t": "text"}, name)
    assert decoded(data, "t") == [["none"], ["1", ".", "0"], [], ["n", "/", "a", ",", "007"]]


def test_a_text_keeps_its_first_tokens_and_the_most_frequent_ones(tmp_path):
    write_csv(tmp_path / "rows.csv", {"t": ["z c b x x x", "z a", "z"], "label": [0, 1, 1]})
    data = prepared(
        tmp_path, {"t": {"kind": "text", "max_length": 3, "vocabulary_size": 3, "encoder": "lstm"}}
    )
    assert decoded(data, "t") == [["z", "?", "b"], ["z", "a"], ["z"]]
    assert cells(data, "t")[2] == [4, 0, 0]
    assert data.layout.features["t"].shape == (3, 4)
    assert data.remarks == ["t has texts of up to 6 tokens; each keeps its first 3."]
    assert data.train.cell(1, "t") == ("t", "z a")


def test_a_text_that_shares_a_table_is_tokenized_as_its_owner_is(tmp_path):
    write_csv(tmp_path / "rows.csv", {"q": ["ab", "b"], "a": ["b", "ab"], "label": [0, 1]})
    data = prepared(
        tmp_path, {"q": {"kind": "text", "tokens": "trigrams"}, "a": {"kind": "text", "table": "q"}}
    )
    assert decoded(data, "a") == [["#b#"], ["#ab", "ab#"]]
    assert cells(data, "a") == cells(data, "q")[::-1]
    features = {"q": "text", "a": {"kind": "text", "table": "q", "tokens": "trigrams"}}
    assert "set `tokens` on q alone" in refusal(tmp_path, features)


def test_windows_of_words_keep_line_ends_and_their_place(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"To be,\r\n\r\nor not\r\nto be")
    (tmp_path / "b.txt").write_text("Ay\n")
    data = prepared(tmp_path, train="*.txt", model={"kind": "language_model", "tokens": "words", "window": 4})
    assert decoded(data, "text") == [
        ["To", "be", ",", "\n"],
        ["\n", "or", "not", "\n"],
        ["to", "be"],
        ["Ay", "\n"],
    ]
    places = [(file[-5:], line) for file, line in map(data.train.place, range(4))]
    assert places == [("a.txt", 1), ("a.txt", 2), ("a.txt", 4), ("b.txt", 1)]
    assert (data.classes, data.class_rows, data.remarks) == ([], [], [])
    assert not training_rows(data).labels.any()


@given(st.text("ab é\n\t", min_size=1, max_size=60), st.integers(2, 9))
def test_windows_of_characters_are_the_whole_file(tmp_path, monkeypatch, text, window):
    monkeypatch.setattr(text_windows, "_BLOCK_CHARACTERS", 7)
    (tmp_path / "a.txt").write_text(text)
    data = prepared(tmp_path, train="a.txt", model={"kind": "language_model", "window": window})
    found = [data.features.decode("text", ids) for ids in cells(data, "text")]
    starts = range(0, len(text), window)
    assert found == [text[start : start + window] for start in starts]
    assert [data.train.place(n)[1] for n in range(len(found))] == [1 + text[:s].count("\n") for s in starts]


def test_running_text_must_be_text(tmp_path):
    WRITERS["rows.parquet"](tmp_path / "rows.parquet", {"text": ["a"]})
    assert "reads plain text" in refusal(tmp_path, train="rows.parquet", model={"kind": "language_model"})


def test_lines_in_windows_1252_are_the_same_text(tmp_path):
    found = []
    for encoding in ("utf-8", "cp1252", "utf-16"):
        (tmp_path / encoding).write_text("Naïve \u2013 “film”\nbad\n", encoding)
        found.append(
            contents(prepared(tmp_path, {"text": "text"}, {"files": encoding, "format": "text", "label": 1}))
        )
    assert found[0] == found[1] == found[2]


@pytest.mark.long
def test_the_public_data_sets_read(tmp_path):
    def read(model, train):
        data = prepared(tmp_path, model=model, train=train)
        assert not data.invalid_rows
        return data

    plays = read({"kind": "language_model"}, str(public_data("shakespeare") / "input.txt"))
    assert (plays.train.size, len(plays.features.vocabulary("text"))) == (11_154, 65)
    reviews = [
        {"files": str(public_data("rt-polarity") / f"*.{name}"), "format": "text", "label": name}
        for name in ("pos", "neg")
    ]
    data = read(classifier({"text": "text"}), reviews)
    assert (data.classes, data.class_rows) == (["neg", "pos"], [5331, 5331])
    path = public_data("tatoeba") / "cmn.txt"
    pairs = {"files": str(path), "columns": ["en", "zh", "credit"], "quotes": False}
    data = read({"kind": "seq2seq", "input": "en", "target": "zh"}, pairs)
    assert data.train.size == len(path.read_bytes().splitlines())
    assert (
        data.features.decode("target", data.train.read(np.array([0])).cells(data.layout, "target")[0])
        == "嗨。"
    )
    towers = {
        "kind": "dssm",
        "user": {"qtext": "text"},
        "item": {"atext": {"kind": "text", "table": "qtext"}},
    }
    assert min(read(towers, str(public_data("trecqa") / "train.csv")).class_rows) > 300
    data = read(classifier({"x1..x10": "number"}), str(public_data("magic04") / "magic04.data"))
    assert (data.classes, data.class_rows) == (["g", "h"], [12_332, 6688])
    showers = [
        {"files": str(public_data("fact") / f"{name}.hdf5"), "label": name} for name in ("gamma", "proton")
    ]
    assert read(classifier({"size": "number", "width": "number"}), showers).classes == ["gamma", "proton"]
