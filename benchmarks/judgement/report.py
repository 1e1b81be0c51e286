"""Prints the tally as Markdown."""

from collections import Counter
from collections.abc import Iterable

from benchmarks.judgement.scoring import TOLERANCE, Outcome, Summary, gain, main_metric

LEARNED_AUC = 0.6

_HEALTHY_COLUMNS = {
    "Needless action": lambda outcome: outcome.has_needless_action,
    "Worse than off": lambda outcome: outcome.is_worse,
    "Lost": lambda outcome: outcome.is_lost,
    "Only a notice": lambda outcome: outcome.has_only_notices,
    "A notice in training": lambda outcome: bool(outcome.guarded["incidents"]),
    "A data finding": lambda outcome: bool(outcome.guarded.get("data_findings")),
}
_FAULTY_COLUMNS = {
    "Right cause": lambda outcome: outcome.has_right_cause,
    "Silent, harmless": lambda outcome: outcome.is_silent_and_harmless,
    "Silent, damaged": lambda outcome: outcome.is_silently_damaged,
    "Finished, damaged": lambda outcome: outcome.is_damaged,
    "Innocent rows named": lambda outcome: bool(outcome.innocent_rows),
    "Stopped": lambda outcome: outcome.is_lost,
    "Harmful with detectors off": lambda outcome: (
        bool(outcome.off["incidents"]) or gain(outcome.off, outcome.clean) < -TOLERANCE
    ),
}


def format_outcome(outcome: Outcome) -> str:
    runs = {"guarded": outcome.guarded, "off": outcome.off, "clean": outcome.clean}
    incidents = Counter(f"{found['cause']}/{found['action']}" for found in outcome.incidents)
    parts = [
        f"seed {outcome.seed}, {outcome.kind}: {', '.join(outcome.misses) or 'right'}",
        ", ".join(f"{name} {_format_result(summary)}" for name, summary in runs.items() if summary),
        ", ".join(f"{count} {name}" for name, count in incidents.items()) or "no incident",
    ]
    if outcome.fault:
        parts.append(outcome.fault.description)
        if innocent := outcome.innocent_rows:
            parts.append(f"{len(innocent)} innocent, first {innocent[0]}")
    return "; ".join([*parts, outcome.description])


def print_report(outcomes: list[Outcome]) -> None:
    healthy = [outcome for outcome in outcomes if not outcome.fault]
    faulty = [outcome for outcome in outcomes if outcome.fault]
    if healthy:
        _print_table("Healthy", healthy, _HEALTHY_COLUMNS)
        if finished := [outcome for outcome in healthy if not outcome.is_lost]:
            worst = min(finished, key=lambda outcome: outcome.gap)
            print(
                f"\nWorst gap of a finished run to the detectors off: {worst.gap:+.4f} (seed {worst.seed})."
            )
            print("Where there is no AUC, 1% of the loss counts as 0.005.")
    if faulty:
        _print_table("Fault", faulty, _FAULTY_COLUMNS)
    harmless = [outcome for outcome in faulty if outcome.is_silent_and_harmless]
    _print_list("Misses", [outcome for outcome in outcomes if outcome.misses and outcome not in harmless])
    _print_list("Silent, but within 0.005 of the clean twin", harmless)
    _print_list(
        "The baseline itself did not learn", [outcome for outcome in outcomes if not _learns(outcome)]
    )


def _learns(outcome: Outcome) -> bool:
    metric = main_metric(outcome.clean or outcome.off)
    return metric is not None and (metric[0] != "auc" or metric[1] >= LEARNED_AUC)


def _format_result(summary: Summary) -> str:
    if metric := main_metric(summary):
        return f"{metric[0]} {metric[1]:.4g}"
    if summary["state"] == "crashed":
        return f"crashed ({summary['message'].splitlines()[-1]})"
    return summary["state"]


def _print_table(title: str, outcomes: list[Outcome], columns: dict) -> None:
    print()
    _print_row([title, "Jobs", *columns])
    _print_row(["---"] * (2 + len(columns)))
    kinds = sorted({outcome.kind for outcome in outcomes})
    groups = {kind: [outcome for outcome in outcomes if outcome.kind == kind] for kind in kinds}
    for name, group in (groups | {"**all**": outcomes}).items():
        _print_row([name, len(group), *(sum(map(applies, group)) for applies in columns.values())])


def _print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def _print_list(title: str, outcomes: list[Outcome]) -> None:
    if outcomes:
        print(f"\n{title}:\n")
        for outcome in outcomes:
            print(f"- {format_outcome(outcome)}")
