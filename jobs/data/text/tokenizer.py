"""Splits text into tokens, and joins them again.

The rules are data: a table of code points and a list of RE2 replacements. `tf_tokenizer` runs the same ones.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from evenkeel.jobs.data.arrow import flatten_lists, map_non_ascii
from evenkeel.jobs.spec.features import Tokens
from evenkeel.monitor.common.arrays import Array

TOKEN_END, WORD_EDGE, LINE_END = "\x1f", "#", "\n"

# No later code point has a case or a decomposition.
_LAST_NORMALIZED = 0x2FA1D
# Accents, skin tones, and the vowels and finals of a Hangul syllable.
_MARKS = r"[\pM\x{1F3FB}-\x{1F3FF}\x{1160}-\x{11FF}]*"
_WORD = rf"(?:[^\PL\p{{Han}}]|[^\PN\p{{Han}}]|\pM)+|\n|[^ ]{_MARKS}"
_CHARACTER = rf"\n|.{_MARKS}"
_WIDE = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
_NEEDLESS_SPACE = re.compile(
    rf" (?=[\n.,;:!?%)\]}}\u201d{_WIDE}])|(?<=[\n(\[{{\u201c{_WIDE}]) | (?=['\u2019-] \w)|(?<= ['\u2019-]) (?=\w)"
)


@cache
def normalization_table(lowercase: bool) -> dict[int, str]:
    """Map each code point that lowercasing or NFD changes. Unlike NFC, NFD needs no context."""
    normalized = (
        (code, unicodedata.normalize("NFD", chr(code).lower() if lowercase else chr(code)))
        for code in range(_LAST_NORMALIZED + 1)
    )
    return {code: text for code, text in normalized if text != chr(code)}


@dataclass(frozen=True)
class Tokenizer:
    tokens: Tokens
    lowercase: bool = True
    keeps_lines: bool = False
    """Whether a line break is a token. If so, texts are not trimmed."""

    def replacements(self) -> list[tuple[str, str]]:
        """Return the regex replacements that put `TOKEN_END` after each word or character."""
        steps = [(r"[\r\x{AD}\x{200B}\x{FEFF}]", ""), (r"[\x00-\x08\x0b-\x1f\x7f-\x9f\pZ]", " ")]
        if not self.keeps_lines:
            steps += [(r"[\t\n]", " "), (r"^ +| +$", "")]
        if self.tokens == "characters":
            return [*steps, (_CHARACTER, rf"\0{TOKEN_END}")]
        return [*steps, (r"\t", " "), (_WORD, rf"\0{TOKEN_END}"), (" ", "")]

    def normalize(self, texts: pa.Array) -> pa.Array:
        texts = pc.ascii_lower(texts) if self.lowercase else texts
        return map_non_ascii(texts, lambda text: text.translate(normalization_table(self.lowercase)))

    def tokenize(self, texts: pa.Array) -> tuple[pa.Array, Array]:
        """Return the tokens of all texts, and for each token the row of its text."""
        texts = self.normalize(texts.fill_null(""))
        for pattern, replacement in self.replacements():
            texts = pc.replace_substring_regex(texts, pattern, replacement)
        tokens, rows = flatten_lists(pc.split_pattern(texts, TOKEN_END))
        is_token = pc.binary_length(tokens).to_numpy() > 0
        tokens, rows = tokens.filter(is_token), rows[is_token]
        if self.tokens != "trigrams":
            return tokens, rows
        words = pc.dictionary_encode(tokens)
        word_trigrams = pa.array(map(_trigrams, words.dictionary.to_pylist()), pa.list_(pa.string()))
        trigrams, word_numbers = flatten_lists(word_trigrams.take(words.indices))
        return trigrams, rows[word_numbers]

    def split(self, text: str) -> list[str]:
        return list(self.tokenize(pa.array([text], pa.string()))[0].to_pylist())

    def join(self, tokens: Sequence[str]) -> str:
        """Detokenize. Word tokens have lost their spacing, so they get the conventional one."""
        if self.tokens == "characters":
            return unicodedata.normalize("NFC", "".join(tokens))
        if self.tokens == "trigrams":
            letters = (f"{token[1:-1]} " if token.endswith(WORD_EDGE) else token[1:-1] for token in tokens)
            tokens = "".join(letters).split()
        return unicodedata.normalize("NFC", _NEEDLESS_SPACE.sub("", " ".join(tokens)))


def _trigrams(word: str) -> list[str]:
    edged = f"{WORD_EDGE}{word}{WORD_EDGE}"
    return [edged[start : start + 3] for start in range(len(word))]
