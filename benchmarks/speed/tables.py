"""Step time and memory as the embedding tables grow."""

import psutil

from benchmarks.speed import runs
from benchmarks.speed.results import Figure, Options, Table, ratios
from benchmarks.speed.workload import ROWS_A_RANK

_GIGABYTE, _MEMORY_FACTOR = 1e9, 2.2
# An embedding of 32 floats, and Adagrad's slot.
_BYTES_AN_ID = 2 * 32 * 4
_TIMES_FOR_20_MILLION = 50 / 3


def ten_times(options: Options) -> Table:
    return _compare(options, 10, options.repeats, at_most=1.2)


def twenty_million(options: Options) -> Table:
    """Once, unless more repeats than usual are asked for: each start writes a checkpoint of 5 GB."""
    return _compare(options, _TIMES_FOR_20_MILLION, max(1, options.repeats // 3), at_most=None)


def _compare(options: Options, times: float, repeats: int, at_most: float | None) -> Table:
    workload = options.workload
    ids = {factor: round((workload.users + workload.items) * factor) for factor in (1, times)}
    ranks = min(2, int(psutil.virtual_memory().available // _allowance(ids[times] * _BYTES_AN_ID)))
    if not ranks:
        raise runs.Failed(
            f"{ids[times]:,} ids need {_allowance(ids[times] * _BYTES_AN_ID) / 1e9:.0f} GB of memory"
        )
    batch = ranks * ROWS_A_RANK
    settings = [f"ranks={ranks}", f"train.batch_size={batch}", "checkpoint.every_seconds=1e6"]
    settings.append("train.tables=replicated")
    settings.append(f"train.max_steps={workload.steps_before_the_id_list(batch)}")
    steps, peaks, shares, own_shares = ({factor: list[float]() for factor in ids} for _ in range(4))
    for _ in range(repeats):
        for factor in ids:
            job = workload.job_with_tables_times(factor)
            with runs.scratch() as folder, runs.evenkeel(job, folder, settings) as run:
                steps[factor].append(1000 * runs.step_seconds(run.steady(options.seconds)))
                (peak, mapped), state = run.peak_bytes(), run.state_bytes()
            assert state >= ids[factor] * _BYTES_AN_ID * 0.99, "the tables lack some ids"
            peaks[factor].append(peak / _GIGABYTE)
            shares[factor].append(peak / _allowance(state))
            own_shares[factor].append((peak - mapped) / _allowance(state))
    table = Table(f"{ids[times]:,} ids against {ids[1]:,}, on {'two ranks' if ranks == 2 else 'one rank'}")
    table.figures = [Figure(f"A step with {ids[factor]:,} ids, ms", steps[factor]) for factor in ids]
    table.figures.append(
        Figure("The larger against the smaller", ratios(steps[times], steps[1]), at_most=at_most)
    )
    for factor in ids:
        table.figures += [
            Figure(f"A rank's peak memory with {ids[factor]:,} ids, GB", peaks[factor]),
            Figure("That against 1 GB + 2.2 times weights and slots", shares[factor], at_most=1),
            Figure("The same without mapped pages of the data cache", own_shares[factor], at_most=1),
        ]
    if ranks == 1:
        table.notes.append("Two ranks of the larger do not fit in this machine's memory.")
    return table


def _allowance(state_bytes: float) -> float:
    return _GIGABYTE + _MEMORY_FACTOR * state_bytes
