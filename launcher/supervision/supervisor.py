"""Keeps a program's ranks running until they reach an ending. It knows them by their events alone."""

import time
from collections.abc import Sequence
from contextlib import suppress

from evenkeel.jobs.host.survey import Survey
from evenkeel.launcher.cluster.cluster import Cluster, Unreachable
from evenkeel.launcher.supervision.attempt import Attempt, Outcome
from evenkeel.launcher.supervision.host_pool import HostPool
from evenkeel.launcher.supervision.postmortem import Failure, ending_after, examine, note_oom_kill
from evenkeel.launcher.supervision.restarts import RestartPolicy
from evenkeel.launcher.supervision.watchdog import Watchdog
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.common.errors import EXIT_STATUS
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.common.stop_requests import StopRequests
from evenkeel.monitor.journal.events import Ended, Event, Incident, Notice
from evenkeel.monitor.journal.writer import Journal
from evenkeel.monitor.recovery.incident_store import IncidentRecord, report_incident

STACKS = "stacks.txt"


class Supervisor:
    def __init__(
        self,
        journal: Journal,
        cluster: Cluster,
        program: Sequence[str],
        settings: RecoverySettings,
        *,
        is_script: bool = False,
    ) -> None:
        """`is_script` is for a program that has more to do once its training has finished."""
        self._is_script = is_script
        self._journal, self._folder = journal, journal.folder
        self._program, self._settings = program, settings
        self._roster = HostPool(cluster, self._folder, settings.phase_seconds.connecting)
        self._policy = RestartPolicy(settings, self._newest_checkpoint())
        self._stops = StopRequests(self._folder)
        self._has_trained = False
        self._shown_tracebacks: set[str] = set()
        self._judged_hosts: set[str] = set()
        self._faulty_hosts: list[str] = []

    def run(self) -> Ended:
        """Call it in the main thread. Returns the ending that it has journaled."""
        with self._stops.by_signal():
            ending = None
            while ending is None:
                ending = self._stopped() if self._stops.is_made else self._judge(self._work_a_shift())
            self._journal.publish(ending)
        return ending

    def _work_a_shift(self) -> Outcome:
        if self._faulty_hosts:
            self._roster.drop(self._faulty_hosts)
            self._faulty_hosts = []
        cluster = self._roster.cluster
        shift = Attempt(
            self._folder,
            self._pass_on,
            Watchdog(cluster.placement.ranks, self._settings),
            self._stops,
            is_script=self._is_script,
        )
        outcome = shift.run(cluster.command(self._program), lambda: bool(self._faulty_hosts))
        self._has_trained |= outcome.has_trained
        return outcome

    def _pass_on(self, event: Event) -> None:
        self._journal.publish(event)
        if isinstance(event, Incident) and event.cause == "transient" and event.action != "stop":
            self._count_against_host(event)

    def _count_against_host(self, incident: Incident) -> None:
        cluster = self._roster.cluster
        host = None if incident.rank is None else cluster.placement.host_of(incident.rank)
        faults = sum(
            i.cause == "transient" and i.host == incident.host for i in self._journal.state.incidents
        )
        if host is None or host in self._judged_hosts or faults < cluster.spec.max_host_faults:
            return
        self._judged_hosts.add(host)
        told = f"{host} has given {counted(faults, 'transient fault')}"
        if objection := self._roster.objection([*self._faulty_hosts, host]):
            self._journal.publish(Notice(message=f"{told}, but stays: {objection}."))
        else:
            self._faulty_hosts.append(host)
            self._journal.publish(Notice(message=f"{told}. The run saves, and goes on without it."))

    def _judge(self, outcome: Outcome) -> Ended | None:
        """None if the ranks are to start again."""
        if outcome.ending and outcome.ending.state == "finished" and outcome.status and self._is_script:
            message = (
                f"after training, the script exited with status {outcome.status}; see {self._folder.logs}"
            )
            return Ended(state="failed", exit_status=EXIT_STATUS["failed"], message=message)
        if outcome.ending:
            is_pause = outcome.ending.state == "stopped" and self._faulty_hosts and not self._stops.is_made
            return None if is_pause else outcome.ending
        if complaint := next((crash for crash in outcome.crashes if crash.is_input_error), None):
            self._journal.publish(complaint)
            return ending_after(complaint, self._folder)
        if self._stops.is_made:
            return self._stopped()
        return self._answer(examine(outcome, self._roster.cluster.placement.ranks), outcome)

    def _answer(self, failure: Failure, outcome: Outcome) -> Ended | None:
        if failure.raised and failure.raised.message not in self._shown_tracebacks:
            self._shown_tracebacks.add(failure.raised.message)
            self._journal.publish(failure.raised)
        checkpoint = self._newest_checkpoint()
        gone = self._call_hosts(failure, outcome)
        refusal = self._policy.refusal(failure, checkpoint, has_trained=self._has_trained)
        if gone and not refusal:
            refusal = self._roster.objection([*gone, *self._faulty_hosts])
        if refusal:
            self._file(failure, outcome, f"The run ends: {refusal}.", None)
            message = f"{failure.what}; see {self._log_of(failure)}"
            return Ended(state="failed", exit_status=EXIT_STATUS["failed"], message=message)

        pause = self._policy.pause_seconds
        plan = f"The ranks start again from checkpoint {checkpoint}" + f", in {pause:g} s" * bool(pause)
        if gone:
            self._roster.drop(gone)
            plan += (
                f", without {', '.join(gone)}: {counted(self._roster.cluster.placement.ranks, 'rank')} in all"
            )
        self._file(failure, outcome, f"{plan}.", checkpoint)
        resume_at = time.monotonic() + pause
        while time.monotonic() < resume_at and not self._stops.is_made:
            time.sleep(0.05)
        return None

    def _call_hosts(self, failure: Failure, outcome: Outcome) -> list[str]:
        """Adds what the suspects' hosts answer to the failure. Returns those that are gone."""
        if failure.raised:
            return []
        # Another host that is gone can keep a healthy rank from starting.
        answers = self._roster.call([] if failure.is_at_launch else failure.ranks)
        for rank in outcome.beats.keys() & failure.ranks[:1]:
            answer = next(iter(answers.values()))
            note_oom_kill(
                failure, outcome.beats[rank], answer.oom_kills if isinstance(answer, Survey) else None
            )
        gone = {host: answer for host, answer in answers.items() if isinstance(answer, Unreachable)}
        if gone:
            host, answer = next(iter(gone.items()))
            failure.details = [f"No rank can be started on {', '.join(gone)}. For {host}:", *answer.reasons]
        return list(gone)

    def _file(self, failure: Failure, outcome: Outcome, plan: str, restored_step: int | None) -> None:
        beats = outcome.beats
        step = max([self._journal.state.step, *(beat.step for beat in beats.values())])
        rank = failure.ranks[0] if len(failure.ranks) == 1 else None
        hosts = {beats[blamed].host for blamed in failure.ranks if blamed in beats}
        # A rank that is killed has no last words, and its last beat may be a second old.
        when = f"step {step}" if outcome.hang or not outcome.has_trained else f"about step {step}"
        incident = Incident(
            step=step,
            rank=rank,
            host=hosts.pop() or None if len(hosts) == 1 else None,
            cause=failure.cause,
            action="stop" if restored_step is None else "restart",
            restored_step=restored_step,
            seconds=round(outcome.hang.seconds, 1) if outcome.hang else 0.0,
            message="\n".join([f"{when}: {failure.what}.", *failure.details, plan]),
        )
        incident = report_incident(self._folder, self._journal.publish, IncidentRecord(incident))
        stacks = [
            f"rank {number} ({beat.host}), step {beat.step}, {beat.phase}, {beat.collectives} collectives:\n"
            f"{beat.stack or '  no stack; its log may have one'}\n"
            for number, beat in sorted(beats.items())
        ]
        if outcome.hang:
            with suppress(OSError):
                (self._folder.incident(incident.number) / STACKS).write_text("\n".join(stacks), "utf-8")

    def _log_of(self, failure: Failure) -> str:
        logs = [self._folder.rank_log(rank) for rank in failure.ranks[:1]]
        return str(next((log for log in logs if log.exists()), self._folder.logs))

    def _newest_checkpoint(self) -> int:
        return max(CheckpointDirectory(self._folder.checkpoints).steps(), default=0)

    @staticmethod
    def _stopped() -> Ended:
        message = "stopped at once, without saving; the same command resumes"
        return Ended(state="stopped", exit_status=EXIT_STATUS["stopped"], message=message)
