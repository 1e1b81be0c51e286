"""Parses a source's `where`, a condition in Spark's SQL, into comparisons that are joined by AND and OR."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from sqlglot import exp

MAX_WHERE_CHARACTERS = 100_000

Operator = Literal["in", "like", "is null", "<", "<=", ">", ">="]
Value = str | Decimal

_ORDERINGS: dict[str, tuple[Operator, Operator]] = {
    "lt": ("<", ">"),
    "lte": ("<=", ">="),
    "gt": (">", "<"),
    "gte": (">=", "<="),
}


@dataclass(frozen=True)
class Comparison:
    """Compares a column with constants. As in SQL, a missing value passes neither it nor its negation."""

    column: str
    operator: Operator
    values: tuple[Value, ...] = ()
    is_negated: bool = False
    date_format: str | None = None
    """The source's key of that name, which says how the column writes dates."""


@dataclass(frozen=True)
class Junction:
    operator: Literal["and", "or"]
    terms: tuple["Comparison | Junction", ...]


Condition = Comparison | Junction


@lru_cache(64)
def parse_where(text: str) -> Condition:
    """Return the condition, with each NOT moved into a comparison. Raise `ValueError` with a message for the user."""
    # The import takes a tenth of a second, which a job without `where` is spared.
    import sqlglot

    try:
        statements = sqlglot.parse(text, dialect="spark")
        if len(statements) != 1 or not statements[0]:
            raise ValueError("write one condition, such as dt >= '2026-03-01'")
        return _convert(statements[0], is_negated=False)
    except sqlglot.errors.ParseError as error:
        near = f" near {error.errors[0]['highlight']!r:.40}" if error.errors else ""
        raise ValueError(f"this is not a condition in SQL: it cannot be read{near}") from None
    except sqlglot.errors.TokenError:
        raise ValueError("this is not a condition in SQL: a quote or a comment is not closed") from None
    except RecursionError:
        raise ValueError("the condition is nested too deeply") from None


def with_date_format(condition: Condition, date_format: str | None) -> Condition:
    if isinstance(condition, Comparison):
        return replace(condition, date_format=date_format)
    return replace(condition, terms=tuple(with_date_format(term, date_format) for term in condition.terms))


def comparisons(condition: Condition) -> Iterator[Comparison]:
    if isinstance(condition, Comparison):
        yield condition
    else:
        for term in condition.terms:
            yield from comparisons(term)


def columns_of(condition: Condition | None) -> list[str]:
    return list(dict.fromkeys(own.column for own in comparisons(condition))) if condition else []


def describe_condition(condition: Condition) -> list[object]:
    """Return the condition as JSON values. Their hash is stored with runs, so this form must stay as it is."""
    if isinstance(condition, Junction):
        return [condition.operator, *map(describe_condition, condition.terms)]
    values = [value if isinstance(value, str) else [str(value)] for value in condition.values]
    return [condition.column, condition.operator, values, condition.is_negated]


def simplify(condition: Condition, known: Mapping[Comparison, bool]) -> Condition | bool:
    """Return what is left to decide once some comparisons are known, or the result if nothing is."""
    if isinstance(condition, Comparison):
        return known.get(condition, condition)
    deciding = condition.operator == "or"
    terms = [simplify(term, known) for term in condition.terms]
    if any(term is deciding for term in terms):
        return deciding
    if not (left := tuple(term for term in terms if not isinstance(term, bool))):
        return not deciding
    return left[0] if len(left) == 1 else Junction(condition.operator, left)


def _convert(node: "exp.Expr", is_negated: bool) -> Condition:
    node = node.unnest()
    is_negated ^= bool(node.args.get("negate"))
    match node.key:
        case "not":
            return _convert(node.this, not is_negated)
        case "and" | "or":
            terms = tuple(_convert(term, is_negated) for term in node.flatten())
            return Junction("and" if (node.key == "and") != is_negated else "or", terms)
        case "between" if not node.args.get("symmetric"):
            column = _column(node.this)
            low = Comparison(column, ">=", (_value(node.args["low"]),), is_negated)
            high = Comparison(column, "<=", (_value(node.args["high"]),), is_negated)
            return Junction("or" if is_negated else "and", (low, high))
        case "in" if node.expressions:
            return Comparison(_column(node.this), "in", tuple(map(_value, node.expressions)), is_negated)
        case "is" if node.expression.key == "null":
            return Comparison(_column(node.this), "is null", (), is_negated)
        case "like":
            return Comparison(_column(node.this), "like", (str(_value(node.expression)),), is_negated)
        case "column":
            return Comparison(_column(node), "in", (Decimal(1),), is_negated)
        case "eq" | "neq" | "lt" | "lte" | "gt" | "gte":
            is_swapped = node.expression.key == "column" and node.this.key != "column"
            name, value = (node.expression, node.this) if is_swapped else (node.this, node.expression)
            operator = _ORDERINGS[node.key][is_swapped] if node.key in _ORDERINGS else "in"
            return Comparison(_column(name), operator, (_value(value),), is_negated != (node.key == "neq"))
    raise ValueError(
        f"{_quote(node)} is not supported; compare columns with constants by =, !=, <, <=, >, >=, IN, "
        "BETWEEN, LIKE or IS NULL, and join those with AND, OR and NOT"
    )


def _column(node: "exp.Expr") -> str:
    from sqlglot import exp

    if not isinstance(column := node.unnest(), exp.Column):
        raise ValueError(f"{_quote(node)} is not a column; a name with spaces or signs goes in backticks")
    return ".".join(part.name for part in column.parts)


def _value(node: "exp.Expr") -> Value:
    node = node.unnest()
    if node.is_string:
        return str(node.this)
    if node.is_number:
        return Decimal(str(node.to_py()))
    if node.key == "boolean":
        return Decimal(int(node.this))
    if node.key in ("cast", "trycast") and node.args["to"].this.name.startswith(("DATE", "TIMESTAMP")):
        return str(_value(node.this))
    if node.key == "null":
        raise ValueError("nothing equals NULL; write IS NULL or IS NOT NULL")
    raise ValueError(f"{_quote(node)} is not a constant; put text and dates in quotes, as in '2026-03-01'")


def _quote(node: "exp.Expr") -> str:
    return f"{node.sql('spark'):.60}"
