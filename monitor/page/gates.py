"""The rows of the page's table of gates."""

from dataclasses import dataclass
from typing import Literal

from evenkeel.monitor.journal.run_state import RunState


@dataclass(frozen=True)
class GateRow:
    name: str
    limit: float
    result: Literal["passed", "failed", "pending", "not checked"]
    value: float | None = None
    message: str = ""

    @property
    def is_floor(self) -> bool:
        return self.name.startswith("accept.at_least.")


def build_gate_rows(state: RunState) -> list[GateRow]:
    """Return a row for each gate of the latest launch. A gate is pending while the run goes on or can resume."""
    is_open = state.state in ("running", "stopped")
    rows = {
        gate.name: GateRow(gate.name, gate.limit, "pending" if is_open else "not checked")
        for gate in state.pending_gates
    }
    for gate in state.ending.gates if state.ending else ():
        result: Literal["passed", "failed"] = "passed" if gate.passed else "failed"
        rows[gate.name] = GateRow(gate.name, gate.limit, result, gate.value, gate.message)
    return list(rows.values())
