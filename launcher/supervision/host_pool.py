"""The hosts that are still in the run, and when one is dropped."""

from dataclasses import replace

from evenkeel.jobs.host.probe import HostInfo
from evenkeel.launcher.cluster.cluster import Cluster, Unreachable
from evenkeel.launcher.cluster.hosts import Host
from evenkeel.monitor.common.formatting import counted
from evenkeel.monitor.common.run_folder import RunFolder

MAX_PROBE_SECONDS = 30.0


class HostPool:
    def __init__(self, cluster: Cluster, folder: RunFolder, connecting_seconds: float) -> None:
        self.cluster = cluster
        self._job_file = str(folder.job.absolute())
        self._probe_seconds = min(connecting_seconds, MAX_PROBE_SECONDS)

    def probe_ranks(self, ranks: list[int]) -> dict[str, HostInfo | Unreachable]:
        """Probe the hosts of these ranks, or all hosts if the list is empty."""
        placement = self.cluster.placement
        hosts = (placement.host_of(rank) or "localhost" for rank in ranks or range(placement.ranks))
        return self._probe(list(dict.fromkeys(hosts)))

    def reason_to_keep(self, hosts: list[str]) -> str | None:
        """Return why the run cannot do without these hosts, or None if it can."""
        before, after = self.cluster.placement, self.cluster.placement.without(hosts)
        least = min(self.cluster.spec.min_ranks, before.ranks)
        if after.ranks < least:
            return f"{counted(after.ranks, 'rank')} would remain, and cluster.min_ranks is {least}"
        first = after.hosts[0].name
        if first != before.hosts[0].name and not Host(first).is_local:
            answer = self._probe([first])[first]
            if isinstance(answer, HostInfo) and not answer.existing:
                return f"rank 0 would move to {first}, which cannot see the run folder"
        return None

    def drop(self, hosts: list[str]) -> None:
        self.cluster = replace(self.cluster, placement=self.cluster.placement.without(hosts))

    def _probe(self, hosts: list[str]) -> dict[str, HostInfo | Unreachable]:
        return self.cluster.probe(hosts, [self._job_file], self._probe_seconds)
