"""What the README and the manual show: job files, commands and Python. CONTRIBUTING.md has the convention."""

import re
import shlex
from dataclasses import dataclass
from itertools import takewhile

from markdown_it import MarkdownIt

from support.common import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
_SHELL = ("", "sh", "bash", "console")
_COMMAND = re.compile(r"(?:^|[\s(]|bin/)evenkeel( +[-a-z].*)")


@dataclass(frozen=True)
class Shown:
    page: str
    line: int
    language: str
    """`inline` for a span within a sentence or a table."""
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def _shown():
    for page in PAGES:
        name = str(page.relative_to(ROOT))
        for token in MarkdownIt().enable("table").parse(page.read_text()):
            if token.type in ("fence", "code_block"):
                yield Shown(name, token.map[0] + 1, token.info.strip(), token.content)
            for span in token.children or ():
                if span.type == "code_inline":
                    yield Shown(name, token.map[0] + 1, "inline", span.content)


SHOWN = list(_shown())


def blocks(language):
    return [shown for shown in SHOWN if shown.language == language]


def commands():
    """Each `evenkeel ...`, with its arguments up to where the shell would end them."""
    for shown in SHOWN:
        if shown.language in (*_SHELL, "inline"):
            for line in shown.text.replace("\\\n", " ").splitlines():
                if found := _COMMAND.search(re.sub(r"(^|\s)#.*", "", line)):
                    words = shlex.shlex(found[1], posix=True, punctuation_chars=True)
                    words.whitespace_split = True
                    yield shown, list(takewhile(lambda word: word.strip("();<>|&") or not word, words))


def script_names():
    """What a snippet may take for granted: the model, data and functions of the reader's own script."""
    import keras
    import numpy as np
    import tensorflow as tf

    x = np.random.default_rng(0).normal(size=(96, 4)).astype(np.float32)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    optimizer = keras.optimizers.SGD()
    model.compile(optimizer, "binary_crossentropy")

    def forward_backward(x, y):
        with tf.GradientTape() as tape:
            predictions = model(x)
            loss = tf.reduce_mean(keras.losses.binary_crossentropy(y, predictions))
        return loss, predictions, tape.gradient(loss, model.trainable_variables)

    return {
        "model": model,
        "optimizer": optimizer,
        "batches": tf.data.Dataset.from_tensor_slices((x, (x[:, :1] > 0).astype(np.float32))).batch(32),
        "forward_backward": forward_backward,
        "averaged": lambda gradients: gradients,
        "apply": lambda gradients: optimizer.apply(gradients, model.trainable_variables),
        "auc": keras.metrics.AUC(),
    }
