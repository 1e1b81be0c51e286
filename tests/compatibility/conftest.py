import os
from pathlib import Path

import pytest

OUTPUT_NAMES = Path(__file__).with_name("output_names.txt")


@pytest.fixture
def check_names():
    """Returns a function that fails unless an output still has every name that is pinned for it.

    Each line of output_names.txt is `OUTPUT | NAME: TYPE`. A name that was pinned as null may have any type.
    Under `make pin`, the function also adds the output's new names to the file.
    """

    def check(output, produced):
        lines = set(OUTPUT_NAMES.read_text().splitlines())
        pinned = {line.partition(" | ")[2] for line in lines if line.startswith(f"{output} | ")}
        of_any_type = {f"{name.rpartition(': ')[0]}: null" for name in produced}
        missing = sorted(pinned - produced - of_any_type)
        assert not missing, "\n".join([f"Gone or changed in {output}:", *missing])
        if os.environ.get("EVENKEEL_PIN"):
            lines |= {f"{output} | {name}" for name in produced}
            OUTPUT_NAMES.write_text("".join(f"{line}\n" for line in sorted(lines)))
        else:
            assert pinned, f"Nothing is pinned for {output}. Run `make pin`."

    return check
