"""The sections of the models that generate text."""

from typing import Literal

from pydantic import Field, PositiveInt

from evenkeel.jobs.spec.features import FeatureSpec
from evenkeel.jobs.spec.models.base import Labels, ModelSection
from evenkeel.jobs.spec.shorthands import ShorthandSection
from evenkeel.monitor.common.settings import Section

TEXT, INPUT, TARGET = "text", "input", "target"


class Tokens(Section):
    tokens: Literal["characters", "words"] = "characters"
    """The unit of tokenization."""
    vocabulary_size: int = Field(10_000, ge=1, le=1_000_000)
    """The maximum vocabulary size. The most frequent tokens are kept."""
    lowercase: bool = False
    """Whether the text is lowercased."""

    def feature(self, column: str, max_length: int) -> FeatureSpec:
        options = self.model_dump(include=set(Tokens.model_fields))
        return FeatureSpec(kind="text", column=column, max_length=max_length, encoder="lstm", **options)


class Sentences(Tokens, ShorthandSection):
    shorthand_key = "column"
    column: str
    """The column that holds the text."""
    max_length: int = Field(50, ge=1, le=2000)
    """The maximum number of tokens. A longer text keeps its first tokens."""


class _Recurrent(ModelSection):
    cell: Literal["lstm", "gru"] = "lstm"
    """The type of recurrent (RNN) cell."""
    embedding_dim: int = Field(32, ge=1, le=4096)
    """The embedding dimension of the tokens."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout rate of each recurrent layer's outputs."""

    def default_dim(self) -> int:
        return self.embedding_dim

    def labels(self) -> Labels:
        return "none"


class LanguageModelSpec(_Recurrent, Tokens):
    kind: Literal["language_model"]
    """A recurrent language model, which predicts the next token of plain text files."""
    window: int = Field(100, ge=2, le=2000)
    """The context length: the number of tokens in a training row. Each window starts from a zero state."""
    layers: list[PositiveInt] = Field([256], min_length=1)
    """The widths of the recurrent layers."""

    def declared(self) -> dict[str, FeatureSpec]:
        return {TEXT: self.feature(TEXT, self.window)}

    def windowed(self) -> str:
        return TEXT


class Seq2SeqSpec(_Recurrent):
    kind: Literal["seq2seq"]
    """A sequence-to-sequence model (encoder-decoder) with attention, which writes a target text for an input text."""
    input: Sentences
    """The text that the encoder reads: a column name, or a mapping with `column`."""
    target: Sentences
    """The text that the decoder writes: a column name, or a mapping with `column`."""
    units: int = Field(128, ge=2, le=8192)
    """The width of the decoder, and of the encoder's two directions together."""

    def declared(self) -> dict[str, FeatureSpec]:
        sides = {INPUT: self.input, TARGET: self.target}
        return {name: side.feature(side.column, side.max_length) for name, side in sides.items()}

    def targets(self) -> set[str]:
        return {TARGET}
