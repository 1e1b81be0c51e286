"""Hosts made of namespaces, with ranks that follow a script."""

import subprocess

import pytest

from support.cluster import INTERFACE, blamed, hosts_named, processes_of, stand_ins, supervised
from support.common import evenkeel, events_of, small_job, summary_of
from support.processes import finish, program, wait_until, while_alive


@pytest.fixture
def hosts(tmp_path):
    with hosts_named(tmp_path / "net", "alpha", "beta", "gamma") as hosts:
        yield hosts


def across(hosts, names, **cluster):
    cluster = {"hosts": names, "ssh": hosts.agent, "interface": INTERFACE} | cluster
    return {"under": hosts.on("alpha"), "cluster": cluster}


def places(run):
    return [event.hosts for event in events_of(run, "training")]


@pytest.mark.parametrize("mpirun", ["mpirun.openmpi", "mpirun.mpich"])
@pytest.mark.long
def test_a_sites_own_mpi_reaches_other_hosts(hosts, tmp_path, mpirun):
    run, settings = (
        tmp_path / "run",
        across(hosts, "beta,alpha", mpirun=program(mpirun), forward="STAND_IN_TOKEN"),
    )
    supervised(run, "SIGKILL@7:1", env={"STAND_IN_TOKEN": "a b'c"}, **settings)
    assert places(run) == [["alpha", "beta"]] * 2
    assert [(found.rank, found.host) for found in events_of(run, "incident")] == [(1, "beta")]
    assert "is told a b'c" in (run / "logs/rank-1.log").read_text()


def test_a_host_that_keeps_giving_faults_makes_way_for_a_spare(hosts, tmp_path):
    run, faults = tmp_path / "run", ["transient@2:1", "transient@3:1", "wait@3:0", "SIGKILL@7:1"]
    with stand_ins(run, *faults, ranks=2, **across(hosts, "alpha,beta,gamma", max_host_faults=2)) as launcher:
        output = finish(launcher)
    assert "beta has had 2 transient faults" in output
    assert places(run) == [["alpha", "beta"], ["alpha", "gamma"], ["alpha", "gamma"]]
    # It saved first, and that pause is no restart.
    assert [event.step for event in events_of(run, "training")] == [0, 3, 5]
    assert summary_of(run)["restarts"] == 1
    assert "rank 1 (gamma) was killed by SIGKILL" in output


def test_a_host_makes_way_for_a_spare_at_its_second_hardware_fault(hosts, tmp_path):
    run, faults = tmp_path / "run", ["transient@2:1", "hardware@7:1", "hardware@12:1", "hardware@17:1"]
    output = supervised(run, *faults, ranks=2, **across(hosts, "alpha,beta,gamma"))
    assert "beta has had 2 hardware faults. The run goes on without it" in output
    assert places(run) == [["alpha", "beta"]] * 2 + [["alpha", "gamma"]] * 2
    assert [event.step for event in events_of(run, "training")] == [0, 5, 10, 15]
    assert summary_of(run)["restarts"] == 3


def test_a_host_with_hardware_faults_stays_if_the_run_needs_it(hosts, tmp_path):
    run = tmp_path / "run"
    output = supervised(run, "hardware@7:1", "hardware@12:1", **across(hosts, "alpha,beta", min_ranks=2))
    assert "beta has had 2 hardware faults, but stays" in output
    assert places(run) == [["alpha", "beta"]] * 3


@pytest.mark.long
def test_no_host_is_dropped_below_the_minimum(hosts, tmp_path):
    run, settings = tmp_path / "run", across(hosts, "alpha,beta", min_ranks=2)
    with stand_ins(run, "wait@7:0", recovery={"hang_seconds": 3}, **settings) as launcher:
        while_alive(launcher, (run / "fired-wait@7:0").exists)
        hosts.cut_off("beta")
        output = finish(launcher, 4)
    assert blamed(run) == [("hang", 1, "stop")]
    assert "No rank can be started on beta" in output and "cluster.min_ranks is 2" in output


def with_failing_lookups(hosts, first, last, **cluster):
    """Return settings with an agent that fails to look a name up from its first to its last use, as ssh does."""
    agent, uses = hosts.folder / "failing-agent", hosts.folder / "lookups"
    agent.write_text(
        f"#!/bin/bash\necho >> {uses}; use=$(wc -l < {uses})\n(( use < {first} || use > {last} )) || "
        '{ echo "ssh: Could not resolve hostname $1: Name or service not known" >&2; exit 255; }\n'
        f'exec {hosts.agent} "$@"\n'
    )
    agent.chmod(0o755)
    return across(hosts, "alpha,beta", ssh=str(agent), **cluster)


@pytest.mark.long
@pytest.mark.parametrize(("mpirun", "failures"), [(None, 3), ("mpirun.mpich", 1)])
def test_a_name_that_is_not_known_at_first_does_not_end_the_run(hosts, tmp_path, mpirun, failures):
    run, limits = tmp_path / "run", {"phase_seconds": {"connecting": 6}} if mpirun else {}
    settings = with_failing_lookups(hosts, 1, failures, mpirun=mpirun and program(mpirun))
    output = supervised(run, recovery=limits, **settings)
    assert "a host's name could not be looked up" in output and "Could not resolve hostname beta" in output
    assert places(run) == [["alpha", "beta"]]
    assert [(rank, action) for _, rank, action in blamed(run)] == [(None, "restart")]


@pytest.mark.long
def test_a_failed_lookup_after_a_crash_does_not_cost_the_host(hosts, tmp_path):
    output = supervised(tmp_path / "run", "SIGKILL@7:1", **with_failing_lookups(hosts, 2, 2))
    assert "The name look-up failed for beta" in output
    assert places(tmp_path / "run") == [["alpha", "beta"]] * 2


@pytest.mark.long
def test_a_name_that_stays_unknown_ends_the_run_rather_than_shrink_it(hosts, tmp_path):
    run, limits = tmp_path / "run", {"phase_seconds": {"connecting": 3}}
    output = supervised(run, status=4, recovery=limits, **with_failing_lookups(hosts, 1, 99))
    assert "The name look-up failed for beta" in output and "No rank can be started on beta" in output
    assert not places(run)


@pytest.mark.long
def test_a_network_that_leads_nowhere_ends_in_a_hint(hosts, tmp_path):
    # Docker gives every host the same address on its bridge.
    for name in ("alpha", "beta"):
        hosts.run(name, "ip link add docker0 type bridge; ip addr add 10.78.0.1/16 dev docker0")
        hosts.run(name, "ip link add inner type veth peer name outer; ip link set inner master docker0 up")
        hosts.run(name, "ip link set outer up; ip link set docker0 up")
    settings = across(hosts, "alpha,beta", mpirun_args="--mca btl_tcp_if_include docker0")
    output = supervised(tmp_path / "run", recovery={"phase_seconds": {"connecting": 6}}, status=4, **settings)
    assert "cluster.interface=" in output
    assert [action for _, _, action in blamed(tmp_path / "run")] == ["stop"]


def test_the_mpi_operators_layout_works_and_ends_with_its_launcher(hosts, tmp_path):
    """The launcher is no worker, and reaches the pods by long names, from a hostfile that a variable names too."""
    hosts.serve_ssh("beta")
    ssh = hosts.serve_ssh("gamma")
    hostfile = tmp_path / "hostfile"
    hostfile.write_text("beta.pods.test slots=1\ngamma.pods.test slots=1\n")
    operator = {
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_orte_default_hostfile": str(hostfile),
        "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10",
        "OMPI_MCA_orte_set_default_slots": "1",
    }
    cluster = {"hostfile": str(hostfile), "ssh": ssh}
    run = tmp_path / "run"
    with stand_ins(run, "wait@7:0", under=hosts.on("alpha"), env=operator, cluster=cluster) as launcher:
        while_alive(launcher, lambda: events_of(run, "steps"))
        assert len(processes_of(run)) == 4
        launcher.kill()
        wait_until(lambda: not processes_of(run), seconds=20)
    assert places(run) == [["beta", "gamma"]]


def test_doctor_finds_a_host_that_is_down_and_one_with_other_data(hosts, tmp_path):
    job = small_job(tmp_path / "job")
    options = ["--set", f"cluster.ssh={hosts.agent}", "--set", f"cluster.interface={INTERFACE}"]
    hosts.cut_off("gamma")
    output = evenkeel("doctor", "-H", "beta,gamma", *options, under=hosts.on("alpha"), status=4).stdout
    assert "ok    host beta" in output and "FAIL  host gamma" in output and "no route to gamma" in output

    stale = tmp_path / "stale.csv"
    stale.write_text("".join((job.parent / "clicks.csv").read_text().splitlines(keepends=True)[:-1]))
    subprocess.run([*hosts.on("beta"), "mount", "--bind", stale, job.parent / "clicks.csv"], check=True)
    output = evenkeel("doctor", job, "-H", "alpha,beta", *options, under=hosts.on("alpha"), status=4).stdout
    assert "ok    allreduce: 1 MiB over 2 ranks" in output and "ok    TensorFlow: loads on 2 hosts" in output
    assert "FAIL  data: rank 1 (beta) differs" in output and "clicks.csv" in output

    run = ["run", job, "--run-dir", tmp_path / "run", "-H", "alpha,beta", *options]
    refusal = evenkeel(*run, under=hosts.on("alpha"), status=2).stderr
    assert "rank 1 (beta) differs from rank 0 (alpha)" in refusal and "clicks.csv" in refusal
    assert not events_of(tmp_path / "run", "training")
