"""The section of the two-tower model."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from evenkeel.jobs.spec.features import MAX_UNSEEN_RUNS, Features, FeatureSpec
from evenkeel.jobs.spec.models.base import Labels, MultiTaskSection, require_pooling
from evenkeel.jobs.spec.shorthands import as_list
from evenkeel.monitor.common.settings import Section

_DEFAULT_TOP_K = [10, 100]
_COSINE_TEMPERATURE = 0.1


class Negatives(Section):
    batch: bool | Annotated[int, Field(ge=2)] = False
    """In-batch negatives. `true` uses the items of the step's other rows, on all ranks. A number splits the step into
    groups of at most that many rows, on any number of ranks, and uses the items of the row's group."""
    sampled: int = Field(0, ge=0, le=65_536)
    """Uniform negative sampling: the number of items that each step draws from the catalogue."""
    file: int = Field(0, ge=0, le=100)
    """Explicit (hard) negatives: how many of the same user's negative rows each positive row is compared with."""

    @property
    def group_size(self) -> int | None:
        return None if isinstance(self.batch, bool) else self.batch

    @model_validator(mode="after")
    def _check_any_source(self) -> "Negatives":
        if not (self.batch or self.sampled or self.file):
            raise ValueError("set at least one of batch, sampled and file")
        return self


class DssmSpec(MultiTaskSection):
    kind: Literal["dssm"]
    """A two-tower model (DSSM, dual encoder) for retrieval and recommendation."""
    user: Features
    """The features of the user (query) tower, by name."""
    item: Features
    """The features of the item (candidate) tower, by name."""
    embedding_dim: int = Field(32, ge=1, le=4096)
    """The embedding dimension of features that set no `dim`."""
    layers: list[PositiveInt] = [128, 64]
    """The widths of each tower's layers. All but the last end in a ReLU. With `[]`, a tower sums its embeddings, as in
    matrix factorization."""
    similarity: Literal["cosine", "dot"] = "cosine"
    """The similarity function between the user's vector and the item's vector."""
    biases: bool = True
    """Whether each tower adds a learned bias for its user or item."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout rate of each layer's inputs."""
    layer_norm: bool = False
    """Whether each hidden layer has layer normalization before its ReLU."""
    loss: Literal["logistic", "softmax", "pairwise", "contrastive"] = "logistic"
    """The loss function. `logistic` predicts each row's label. `softmax` (sampled softmax), `pairwise` (BPR) and
    `contrastive` rank a positive row's item above negatives."""
    negatives: Negatives | None = None
    """Negative sampling. The default is none for the logistic loss, and in-batch negatives for the other losses."""
    temperature: float | None = Field(None, ge=1e-3, le=1e3)
    """The temperature, which divides the similarity. By default, `logistic` learns a scale, and `softmax` and
    `pairwise` use 0.1 with `cosine` and 1 with `dot`."""
    margin: float = Field(0.4, ge=-1, lt=1)
    """The margin of the contrastive loss. A negative whose cosine is below it adds no loss."""
    negative_weight: float = Field(100.0, gt=0, le=1e6)
    """The weight of the negatives' mean loss in the contrastive loss. The positive item has weight 1."""
    log_q: bool = True
    """Whether to apply the logQ correction, which removes the sampling bias against popular items."""
    top_k: Annotated[list[PositiveInt], BeforeValidator(as_list)] | None = Field(None, max_length=10)
    """The cutoffs k of recall@k and NDCG@k over the whole catalogue. The default is 10 and 100 for a model with
    negatives, and no retrieval metrics otherwise."""
    exclude_seen: bool = False
    """Whether the retrieval metrics and `recommend` filter out the items of each user's training rows."""
    rank_new_items: bool | None = None
    """Whether cold-start items, which are in no training row, are ranked too. By default, they are if the item tower
    has a `text` or `numbers` feature, or no `id`."""
    max_age_runs: int | None = Field(None, ge=1, le=MAX_UNSEEN_RUNS)
    """The retention over warm starts: for how many runs, its own included, a row counts for the catalogue, seen items
    and histories. By default, there is no limit."""
    store_catalogue: bool = True
    """Whether a finished run stores its items, users and seen items, so that it works without its training files."""
    user_id: str | None = None
    """The feature that identifies a user. The default is the user tower's first `id`, or else the `by` of its history,
    or else all of its features together."""
    item_id: str | None = None
    """The feature that identifies an item. The default is the item tower's first `id`, or else its first feature."""

    def declared(self) -> dict[str, FeatureSpec]:
        for name in self.user.keys() & self.item.keys():
            if self.user[name] != self.item[name]:
                raise ValueError(f"{name} differs between the towers; give one another name, and a `column`")
        return require_pooling(self.user | self.item)

    def default_dim(self) -> int:
        return self.embedding_dim

    def age_limit(self) -> int | None:
        return self.max_age_runs

    def labels(self) -> Labels:
        return "clicks" if self.negative_sampling else super().labels()

    @property
    def negative_sampling(self) -> Negatives | None:
        return self.negatives or (None if self.loss == "logistic" else Negatives(batch=True))

    @property
    def fixed_scale(self) -> float | None:
        if self.temperature is None and self.loss == "logistic":
            return None
        if self.loss == "contrastive":
            return 1.0
        return 1 / (self.temperature or (_COSINE_TEMPERATURE if self.similarity == "cosine" else 1))

    @property
    def has_offset(self) -> bool:
        """Whether a learned offset is added to the score. Under the contrastive loss it would move the margin."""
        return self.loss != "contrastive"

    @property
    def top_k_cutoffs(self) -> list[int]:
        default = _DEFAULT_TOP_K if self.negative_sampling else []
        return sorted(set(default if self.top_k is None else self.top_k))

    @property
    def user_key_features(self) -> list[str]:
        """The features that tell users apart. A history does so by its column `by`."""
        return [self.user_id_feature] if self.user_id_feature else list(self.user)

    @property
    def user_id_feature(self) -> str | None:
        """The one feature that names a user, if there is one. With a text, rows are queries and not users."""
        has_text = any(feature.kind == "text" for feature in self.user.values())
        histories = (name for name, feature in self.user.items() if feature.history and not has_text)
        return self.user_id or _first_id(self.user) or next(histories, None)

    @property
    def ranks_new_items(self) -> bool:
        if self.rank_new_items is not None:
            return self.rank_new_items
        has_content = any(feature.kind in ("text", "numbers") for feature in self.item.values())
        return has_content or self.item[self.item_key_feature].kind != "id"

    @property
    def item_key_feature(self) -> str:
        return self.item_id or _first_id(self.item) or next(iter(self.item))

    @model_validator(mode="after")
    def _check_choices(self) -> "DssmSpec":
        for side, name, features in (("user", self.user_id, self.user), ("item", self.item_id, self.item)):
            if name and name not in features:
                raise ValueError(f"{side}_id is {name}, and the {side} tower has: {', '.join(features)}")
        if self.top_k and self.labels() == "tasks" and not next(iter(self.task_specs().values())).is_binary:
            raise ValueError("`top_k` ranks the positive rows of the first task, so that must be binary")
        if any(feature.serving_value is not None for feature in self.declared().values()):
            raise ValueError("`serving_value` is for models without towers, such as `kind: ranker`")
        if self.loss == "logistic" and self.negatives and self.negatives.file:
            raise ValueError(
                "the logistic loss trains on the file's negative rows anyway; remove negatives.file"
            )
        return self

    @model_validator(mode="after")
    def _check_contrastive_loss(self) -> "DssmSpec":
        if self.loss != "contrastive":
            for key in ("margin", "negative_weight"):
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"`{key}` is for `loss: contrastive`, and the loss is {self.loss}")
        elif self.similarity != "cosine" or self.biases or self.temperature:
            raise ValueError(
                "the contrastive loss compares a plain cosine with its margin; "
                "set `similarity: cosine` and `biases: false`, and no `temperature`"
            )
        return self


def _first_id(features: dict[str, FeatureSpec]) -> str | None:
    return next((name for name, feature in features.items() if feature.kind == "id"), None)
