"""Settles whether the day or the month comes first in a column of dates such as 01/02/2024, over all of its files."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from evenkeel.jobs.data.cache.parallel import run_in_parallel
from evenkeel.jobs.data.cache.parts import CachedFile
from evenkeel.monitor.common.errors import InputError

_ADVICE = "Set the source's `date_format`, such as '%d/%m/%Y' or '%m/%d/%Y'."


def read_with_date_order(
    tasks: Sequence[Callable[..., CachedFile]], known: Mapping[str, str]
) -> list[CachedFile]:
    """Run each task, which reads one file of a table, and return the files. Raise `InputError` if an order is unclear.

    A file is first read with the day first. If it has ambiguous dates in a column whose month comes first, its task
    runs again with those columns as `month_first`. `known` has the orders that training found.
    """
    files = run_in_parallel(tasks)
    orders = {**known, **find_date_orders(files)}
    again = {}
    for number, file in enumerate(files):
        ambiguous = [name for name, found in file.date_examples.items() if "ambiguous" in found]
        for name in (name for name in ambiguous if name not in orders):
            raise InputError(
                f"{_describe(file, name, 'ambiguous')} can be read in two ways, and no date in the column shows "
                f"whether the day or the month comes first. {_ADVICE}"
            )
        if month_first := sorted(name for name in ambiguous if orders[name] == "month"):
            again[number] = partial(tasks[number], month_first=month_first)
    replaced = dict(zip(again, run_in_parallel(list(again.values())), strict=True))
    return [replaced.get(number, file) for number, file in enumerate(files)]


def find_date_orders(files: Collection[CachedFile]) -> dict[str, str]:
    """Return `day` or `month` for each column in which some date shows what comes first."""
    examples: dict[str, dict[str, str]] = {}
    for file in files:
        for name, found in file.date_examples.items():
            for order in found.keys() - {"ambiguous"}:
                examples.setdefault(name, {}).setdefault(order, _describe(file, name, order))
    for own in (own for own in examples.values() if len(own) > 1):
        raise InputError(f"{own['day']} has the day first, but {own['month']} has the month first. {_ADVICE}")
    return {name: next(iter(own)) for name, own in examples.items()}


def _describe(file: CachedFile, name: str, order: str) -> str:
    line, cell = file.date_examples[name][order]
    return f"{file.path}, line {line}, column {name}: {cell!r}"
