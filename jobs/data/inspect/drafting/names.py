"""What the names of columns and files say about them."""

import re
import unicodedata
from urllib.parse import urlsplit

_MAX_JOB_NAME = 200
_CJK = "\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7a3"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


LABELS = _words("label labels target 标签 標籤 目标 ラベル 레이블 метка etiqueta étiquette rótulo")
EVENTS = _words(
    "click clicked clk like liked converted conversion purchase purchased buy bought install installed "
    "returned attributed "
    "klick geklickt clic клик 点击 是否点击 クリック"
)
OUTCOMES = EVENTS | _words(
    "y class outcome churn churned exited left attrition survived fraud spam duplicate relevant relevance "
    "sentiment polarity diagnosis klasse clase classe класс 类别"
)
RATINGS = _words("rating ratings score stars overall bewertung valoración оценка рейтинг 评分 評価 평점")
# These name the label only where the column is also the first or the last.
LIKELY_OUTCOMES = _words(
    "species digit category variety quality income status result output response default"
)
AMOUNTS = _words("price value sales amount charges cost salary revenue count total")
USERS = _words(
    "user uid customer client member visitor reviewer session query qtext question "
    "benutzer nutzer kunde usuario utilisateur cliente пользователь 用户 ユーザー 사용자"
)
USER_TRAITS = _words("history age gender sex")
ITEMS = _words(
    "item iid product movie film sku asin isbn book song track artist video ad article doc "
    "artikel produkt producto produit товар 商品 物品 电影 アイテム 상품"
)
ANSWERS = _words("answer atext response reply passage document")
KEYS = _words("id uid uuid guid key code zip token 编号")
ROW_NUMBERS = _words("index idx row no nr unnamed 序号")
CATEGORIES = _words("category type hour weekday")
TIMES = _words("timestamp time date datetime ts dt day hour")
# As partition columns, these say when rows were written, and later rows have other values.
PERIODS = _words("year month week day date dt ds")

_FILLERS = _words("is has was")
_SPLITS = _words("train training test dev val valid validation eval")


def split_words(name: str) -> list[str]:
    """Split a name such as `userId`, `用户ID` or RecBole's `rating:float` into lower-case words."""
    name = re.sub(r":(float|token)(_seq)?$", "", name)
    spaced = re.sub(rf"(?<=[a-z])(?=[A-Z])|(?<=[{_CJK}])(?=[A-Za-z])", " ", name)
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", unicodedata.normalize("NFC", spaced).lower()):
        words += [word[:-2], "id"] if word.endswith("id") and word[:-2] in USERS | ITEMS else [word]
    return words


def mentions(name: str, words: frozenset[str]) -> bool:
    return not words.isdisjoint(split_words(name))


def is_called(name: str, words: frozenset[str]) -> bool:
    """Return whether the whole name is one of the words, as `is_click` is and `click_count` is not."""
    own = set(split_words(name.rpartition(".")[2])) - _FILLERS
    return bool(own) and own <= words


def identifies(name: str, words: frozenset[str]) -> bool:
    """Return whether the column names such a thing, as `user_id` does and `user_age` does not."""
    return mentions(name, words) and set(split_words(name)) <= words | KEYS | {"name", "text"}


def is_split_name(file_name: str) -> bool:
    return mentions(file_name, _SPLITS)


def name_job(location: str, *, is_folder: bool) -> str:
    """Return the job's name for an absolute path, a glob or a URL: that of its table's folder, or of its one file."""
    if "://" in location:
        location = location.removeprefix(f"{urlsplit(location).scheme}://")
    parts = [part for part in location.split("/") if part]
    is_file = not is_folder
    # A glob, a partition, a dated folder or a numbered part says which rows of a table, and not which table.
    while parts and re.search(r"[*?=]|\[.+\]\.|^(part|shard)[-_.]?(\w-)?\d|^[\d_-]+(\.|$)", parts[-1]):
        parts.pop()
        is_file = False
    name = parts[-1].lstrip(".") if parts else ""
    if is_file:
        name = name.split(".")[0]
    return re.sub(r"\.(parquet|delta|csv|json)$", "", name)[:_MAX_JOB_NAME] or "job"


def name_classes(file_names: list[str]) -> list[str]:
    """Return each file's class: the part of its name that the others do not share, without a shard's number."""
    pieces = [re.findall(r"[^\W_]+", name) for name in file_names]
    shared = set.intersection(*map(set, pieces))
    own = [[piece for piece in name if piece not in shared] for name in pieces]
    return [
        "_".join([piece for piece in name if not piece.isdecimal()] or name) or file_name
        for name, file_name in zip(own, file_names, strict=True)
    ]
