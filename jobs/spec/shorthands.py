"""The short forms of a job file: one value in place of a list, or in place of a whole section."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, model_validator

from evenkeel.monitor.common.settings import Section


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Names = Annotated[list[str], BeforeValidator(as_list)]


class ShorthandSection(Section):
    # A section of this class may be written as the value of this key alone, as in `optimizer: adam`.
    shorthand_key: ClassVar[str] = "kind"

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        # A column may be named by a number.
        is_shorthand = isinstance(value, str) or (cls.shorthand_key == "column" and isinstance(value, int))
        return {cls.shorthand_key: value} if is_shorthand else value
