"""Column patterns: `seen_*` matches by name, and `x1..x9` is a range of the header."""

from evenkeel.jobs.spec.features import FeatureSpec

WILDCARD, RANGE = "*", ".."


def is_pattern(name: str) -> bool:
    return WILDCARD in name or RANGE in name


def declares_many(name: str, feature: FeatureSpec) -> bool:
    return is_pattern(name) and not (feature.column or feature.columns)


def has_patterns(name: str, feature: FeatureSpec) -> bool:
    return declares_many(name, feature) or bool(feature.columns or feature.exclude)
