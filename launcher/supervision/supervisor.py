"""Keeps a program's ranks running until they reach an ending. It knows them by their events alone."""

import time
from collections.abc import Sequence
from contextlib import suppress

from evenkeel.jobs.host.probe import HostInfo
from evenkeel.launcher.cluster.cluster import Cluster, Unreachable
from evenkeel.launcher.supervision import postmortem, script_exit
from evenkeel.launcher.supervision.attempt import Attempt, AttemptResult
from evenkeel.launcher.supervision.host_pool import HostPool, pause_unless_stopped
from evenkeel.launcher.supervision.postmortem import Failure, failed_ending
from evenkeel.launcher.supervision.rank_output import Echo
from evenkeel.launcher.supervision.restarts import RestartPolicy
from evenkeel.launcher.supervision.watchdog import Watchdog
from evenkeel.monitor.checkpoints.directory import CheckpointDirectory
from evenkeel.monitor.common.errors import EXIT_STATUS, InputError
from evenkeel.monitor.common.formatting import counted, list_evidence
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import RecoverySettings
from evenkeel.monitor.common.stop_requests import StopRequests
from evenkeel.monitor.common.storage import write_text_atomically
from evenkeel.monitor.journal.events import Ended, Event, Incident, Notice
from evenkeel.monitor.journal.writer import Journal
from evenkeel.monitor.recovery.incident_store import IncidentRecord, report_incident

# A restart fixes a fault in a rank's process. A second fault on the same host points to its hardware.
_MAX_HARDWARE_FAULTS = 2


class Supervisor:
    def __init__(
        self,
        journal: Journal,
        cluster: Cluster,
        program: Sequence[str],
        settings: RecoverySettings,
        *,
        is_script: bool = False,
        echo: Echo | None = None,
    ) -> None:
        """A script may enter any number of guards and work outside them, and its exit status counts."""
        self._is_script, self._echo = is_script, echo
        self._journal, self._folder = journal, journal.folder
        self._program, self._settings = program, settings
        self._stops = StopRequests(self._folder)
        self._hosts = HostPool(
            cluster, self._folder, settings.phase_seconds.connecting, self._stops, journal.publish
        )
        self._policy = RestartPolicy(settings, self._count_saved_steps())
        self._has_trained = False
        self._shown_tracebacks: set[str] = set()
        self._hosts_over_fault_limit: set[str] = set()
        self._faulty_hosts: list[str] = []
        self._restart_requested = False

    def run(self) -> Ended:
        """Run the ranks until they end, and publish and return the ending. Call it in the main thread.

        If the ranks found the input wrong, it raises `InputError` instead of returning.
        """
        with self._stops.by_signal():
            ending = None
            while ending is None:
                ending = self._stopped() if self._stops.is_made else self._decide_ending(self._run_attempt())
            self._journal.publish(ending)
        if ending.is_input_error:
            raise InputError(ending.message)
        return ending

    def _run_attempt(self) -> AttemptResult:
        if self._faulty_hosts:
            self._hosts.drop(self._faulty_hosts)
            self._faulty_hosts = []
        cluster, self._restart_requested = self._hosts.cluster, False
        watchdog = Watchdog(cluster.placement.ranks, self._settings, is_script=self._is_script)
        attempt = Attempt(
            self._folder,
            self._handle_event,
            watchdog,
            self._stops,
            is_script=self._is_script,
            echo=self._echo,
        )
        # After a wrong rank, the ranks go back to a checkpoint and stop without being asked.
        result = attempt.run(
            cluster.command(self._program, self._folder.rank_variables()),
            lambda: bool(self._faulty_hosts) and not self._restart_requested,
        )
        self._has_trained |= result.has_trained
        return result

    def _handle_event(self, event: Event) -> None:
        self._journal.publish(event)
        if not isinstance(event, Incident) or event.action == "stop":
            return
        if event.cause in ("transient", "hardware"):
            self._restart_requested |= event.cause == "hardware"
            self._count_host_fault(event)

    def _count_host_fault(self, incident: Incident) -> None:
        cluster = self._hosts.cluster
        host = None if incident.rank is None else cluster.placement.host_of(incident.rank)
        incidents = self._journal.state.incidents
        faults = sum(i.cause == incident.cause and i.host == incident.host for i in incidents)
        limit = cluster.spec.max_host_faults if incident.cause == "transient" else _MAX_HARDWARE_FAULTS
        if host is None or host in self._hosts_over_fault_limit or faults < limit:
            return
        self._hosts_over_fault_limit.add(host)
        finding = f"{host} has had {counted(faults, f'{incident.cause} fault')}"
        if reason := self._hosts.reason_to_keep([*self._faulty_hosts, host]):
            self._journal.publish(Notice(message=f"{finding}, but stays: {reason}."))
        else:
            self._faulty_hosts.append(host)
            self._journal.publish(Notice(message=f"{finding}. The run goes on without it."))

    def _decide_ending(self, result: AttemptResult) -> Ended | None:
        """Return how the run ends, or None if the ranks are to start again."""
        if self._is_script and (not result.ending or result.ending.state == "finished"):
            if ending := self._decide_script_exit(result):
                return ending
        elif result.ending:
            if result.ending.state != "stopped" or self._stops.is_made:
                return result.ending
            if self._restart_requested:
                return self._restart_after_wrong_rank()
            return None if self._faulty_hosts else result.ending
        if final := next((own for own in result.crashes if own.is_input_error or own.is_storage_error), None):
            self._journal.publish(final)
            return postmortem.ending_for_crash(final, self._folder)
        if self._stops.is_made:
            return self._stopped()
        failure = postmortem.diagnose_failure(result, self._hosts.cluster.placement.ranks)
        return self._handle_failure(failure, result)

    def _decide_script_exit(self, result: AttemptResult) -> Ended | None:
        """Return the ending if the script exited outside a guard. Nothing would resume it, so it is not restarted."""
        is_unguarded = not (result.heartbeats or self._has_trained)
        if result.crashes or result.hang or not (result.ending or is_unguarded):
            return None
        if result.status == 0:
            if result.ending:
                return result.ending.model_copy(update={"time": time.time()})
            self._journal.publish(Notice(message=script_exit.UNGUARDED_NOTICE))
            return Ended(state="finished", exit_status=0, message=script_exit.UNGUARDED)
        if self._stops.is_made:
            return self._stopped()
        failure = postmortem.diagnose_failure(result, self._hosts.cluster.placement.ranks)
        if failure.ranks:
            return script_exit.ending_for_failed_script(failure, result, self._folder)
        # No rank is at fault, but mpirun or a host.
        return None

    def _restart_after_wrong_rank(self) -> Ended | None:
        checkpoint = self._newest_checkpoint()
        if refusal := self._policy.request_hardware_restart(self._count_saved_steps()):
            return failed_ending(f"a rank computed wrong numbers, and {refusal}", self._folder.incidents)
        self._journal.publish(Notice(message=f"The ranks start again from checkpoint {checkpoint}."))
        return None

    def _handle_failure(self, failure: Failure, result: AttemptResult) -> Ended | None:
        if failure.raised and failure.raised.message not in self._shown_tracebacks:
            self._shown_tracebacks.add(failure.raised.message)
            self._journal.publish(failure.raised)
        checkpoint = self._newest_checkpoint()
        unreachable = self._probe_suspect_hosts(failure, result)
        if self._stops.is_made:
            return self._stopped()
        refusal = self._policy.request_restart(
            failure, self._count_saved_steps(), has_trained=self._has_trained
        )
        if unreachable and not refusal:
            refusal = self._hosts.reason_to_keep([*unreachable, *self._faulty_hosts])
        if refusal:
            self._report_incident(failure, result, f"The run ends: {refusal}.", None)
            logs = [log for log in map(self._folder.rank_log, failure.ranks[:1]) if log.exists()]
            return failed_ending(failure.summary, logs[0] if logs else self._folder.logs)

        pause = self._policy.backoff_seconds
        plan = f"The ranks start again from checkpoint {checkpoint}"
        if pause:
            plan += f", in {pause:g} s"
        if unreachable:
            self._hosts.drop(unreachable)
            remaining = counted(self._hosts.cluster.placement.ranks, "rank")
            plan += f", without {', '.join(unreachable)}: {remaining} in all"
        self._report_incident(failure, result, f"{plan}.", checkpoint)
        pause_unless_stopped(pause, self._stops)
        return None

    def _probe_suspect_hosts(self, failure: Failure, result: AttemptResult) -> list[str]:
        """Add what the suspects' hosts report to `failure`, and return the hosts that are unreachable."""
        if failure.raised:
            return []
        # Another host that is gone can keep a healthy rank from starting.
        answers = self._hosts.probe_ranks([] if failure.is_at_launch else failure.ranks)
        for rank in result.heartbeats.keys() & failure.ranks[:1]:
            answer = next(iter(answers.values()))
            oom_kills = answer.oom_kills if isinstance(answer, HostInfo) else None
            postmortem.check_oom_kill(failure, result.heartbeats[rank], oom_kills)
        unreachable = {host: answer for host, answer in answers.items() if isinstance(answer, Unreachable)}
        if unreachable:
            host, answer = next(iter(unreachable.items()))
            names = ", ".join(unreachable)
            failure.details = [f"No rank can be started on {names}. For {host}:", *answer.reasons]
        elif failure.is_at_launch and self._hosts.cluster.placement.remote_hosts:
            postmortem.check_transient_launch_failure(failure, result)
        return list(unreachable)

    def _report_incident(
        self, failure: Failure, result: AttemptResult, plan: str, restored_step: int | None
    ) -> None:
        heartbeats = result.heartbeats
        step = max([self._journal.state.step, *(heartbeat.step for heartbeat in heartbeats.values())])
        rank = failure.ranks[0] if len(failure.ranks) == 1 else None
        hosts = {heartbeats[blamed].host for blamed in failure.ranks if blamed in heartbeats}
        # A rank that is killed reports nothing, and its last heartbeat may be a second old.
        when = f"step {step}" if result.hang or not result.has_trained else f"about step {step}"
        incident = Incident(
            step=step,
            rank=rank,
            host=hosts.pop() or None if len(hosts) == 1 else None,
            cause=failure.cause,
            action="stop" if restored_step is None else "restart",
            restored_step=restored_step,
            seconds=round(result.hang.seconds, 1) if result.hang else 0.0,
            evidence=failure.evidence,
            message="\n".join(
                [f"{when}: {failure.summary}.", *failure.details, *list_evidence(failure.evidence), plan]
            ),
        )
        incident = report_incident(self._folder, self._journal.publish, IncidentRecord(incident))
        if result.hang:
            with suppress(OSError):
                path = self._folder.incident(incident.number) / "stacks.txt"
                write_text_atomically(path, postmortem.format_stacks(heartbeats))

    def _newest_checkpoint(self, guard: int | None = None) -> int:
        state = self._journal.state
        folder = RunFolder(self._folder.path, guard or state.guard)
        steps = CheckpointDirectory(folder.checkpoints).steps()
        # A script's later calls of fit keep their checkpoints in folders of their own.
        reported = state.describe_guard(folder.guard).last_save if self._is_script else None
        return max([*steps, reported.step if reported else 0])

    def _count_saved_steps(self) -> int:
        """Return the run's progress, over all the guards of a script."""
        return sum(map(self._newest_checkpoint, {1, *self._journal.state.guards}))

    @staticmethod
    def _stopped() -> Ended:
        message = "stopped at once, without saving; the same command resumes"
        return Ended(state="stopped", exit_status=EXIT_STATUS["stopped"], message=message)
