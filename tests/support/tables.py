"""Training state with embedding tables, whose values after any step are known on any number of ranks."""

import sys
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from evenkeel.monitor import Guard, RunEnded
from evenkeel.monitor.checkpoints.manager import CheckpointManager
from evenkeel.monitor.checkpoints.stored import StoredCheckpoint
from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.common.settings import CheckpointSettings, MonitorSettings
from evenkeel.monitor.distributed.communicator import SingleProcess
from evenkeel.monitor.distributed.engines import start_engine
from evenkeel.monitor.distributed.placement import Placement
from evenkeel.monitor.distributed.table import Table, row_checksums, slots_name, weights_name
from evenkeel.monitor.recovery.policy import RunSize
from support.guard import ROWS, Toy, ToyRun, once, step_once, toy_data
from support.thread_ranks import on_ranks

# Rows, dim, slots and their width: as Adam, row-wise Adagrad and SGD have them. The last has empty shards.
SHAPES = {"users": (331, 3, 2, 3), "items": (150, 4, 1, 1), "days": (7, 2, 0, 2)}


class TableToy(Toy):
    """`sharded` names the tables that are. `change` updates rows in a way that depends on their weights and slots."""

    def __init__(self, comm=None, sharded=(), shapes=SHAPES):
        super().__init__(*toy_data())
        comm, self.tables = comm or SingleProcess(), []
        for name, (rows, dim, slots, width) in shapes.items():
            placement = Placement.replicated(rows, dim)
            if name in sharded:
                placement = Placement.sharded(rows, dim, comm.rank, comm.world_size)
            size = placement.local_size
            arrays = np.full((size, dim), -1, np.float32), np.full((slots, size, width), -1, np.float32)
            keeps = placement.is_sharded and name == "users"
            self.tables.append(Table(name, placement, *arrays, updates_checksums=keeps))

    def arrays(self):
        weights = {weights_name(table.name): table.weights for table in self.tables}
        return super().arrays() | weights | {slots_name(table.name): table.slots for table in self.tables}

    def restore(self, arrays, notes):
        for name, own in self.arrays().items():
            np.copyto(own, arrays[name])

    def reset(self):
        super().reset()
        for table in self.tables:
            for block in table.blocks():
                local = np.arange(block.start, block.stop)
                table.write(local, table.placement.to_global(local)[:, None] + np.arange(table.width) / 16)

    def change(self, seed, share=0.03):
        self.unused += 1
        for table in self.tables:
            placement, random = table.placement, np.random.default_rng([seed, table.width])
            rows = random.choice(placement.rows, random.binomial(placement.rows, share), replace=False)
            local = placement.to_local(rows[placement.owner(rows) == placement.rank])
            table.touch(local)
            table.write(local, np.roll(table.read(local), 1, axis=1) * 0.75 + seed % 13 + 1)
            if table.updates_checksums:
                table.checksums[local] = row_checksums(table.read(local))

    def copy(self):
        return {name: array.copy() for name, array in self.arrays().items()}

    def assert_holds(self, whole):
        """Assert that this rank has its part of the whole arrays."""
        np.testing.assert_array_equal(self.unused, whole["unused"])
        for table in self.tables:
            rows = table.placement.to_global(np.arange(len(table.weights)))
            np.testing.assert_array_equal(table.weights, whole[weights_name(table.name)][rows])
            np.testing.assert_array_equal(table.slots, whole[slots_name(table.name)][:, rows])


def after_steps(steps):
    toy = TableToy()
    toy.reset()
    for step in range(1, steps + 1):
        toy.change(step)
    return toy.copy()


def assert_stored(folder, whole):
    """Assert that one process reads these arrays from a checkpoint, at once and by chosen rows."""
    toy, stored = TableToy(), StoredCheckpoint(folder)
    stored.read_into(toy.arrays())
    toy.assert_holds(whole)
    for table in toy.tables:
        for count in (0, 3, 500):
            rows = np.random.default_rng(count).integers(len(table.weights), size=count)
            np.testing.assert_array_equal(stored.table(table.name).read(rows), table.read(rows))
            np.testing.assert_array_equal(stored.table(table.name).weights(rows), table.weights[rows])


def folder_for(path, rank, blind):
    return RunFolder(path / "not mounted" / "here" if rank in blind else path)


def manager_for(path, comm, toy, blind=(), publish=lambda event: None, **settings):
    folder = folder_for(path, comm.rank, blind)
    return closing(CheckpointManager(folder, CheckpointSettings(**settings), comm, publish, toy.tables))


def save(manager, toy, step, *, is_checkpoint=True, is_best=False):
    """Save, and return why the save was not written, if it was not."""
    manager.start_save(step, toy.arrays(), {"trainee": {}}, is_checkpoint=is_checkpoint, is_best=is_best)
    assert manager.finish_save(lambda fault: False) is None
    return manager.write_problem()


@dataclass
class TableRun(ToyRun):
    toys: list = field(default_factory=list)

    @property
    def resumed_from(self):
        return next(event.step for event in self.events if event.type == "training")

    def checkpoints(self, status):
        return [event.step for event in self.events if event.type == "checkpoint" and event.status == status]

    def assert_ends_right(self, steps):
        assert self.ended is None
        whole = after_steps(steps)
        for toy in self.toys:
            toy.assert_holds(whole)


def run_tables(
    path, steps, *, ranks=2, sharded=("users", "items"), blind=(), meddle=None, engine=None, **checkpoint
):
    """Train under a guard, on threads or as one rank of `engine`. The ranks in `blind` do not see the run folder."""
    checkpoint = {"every_steps": 5, "probation_steps": 2, "incremental": True} | checkpoint
    settings, run = MonitorSettings(checkpoint=checkpoint), TableRun()

    def train(comm):
        toy = TableToy(comm, sharded)
        guard = Guard(
            folder_for(path, comm.rank, blind),
            settings,
            train_state=toy,
            size=RunSize(ROWS, steps),
            comm=comm,
            publish=run.publish,
            tables=toy.tables,
        )
        applied = guard.applied
        guard.applied = lambda: (toy.change(guard.step), applied())
        with closing(guard):
            try:
                guard.start()
                while guard.step <= steps or not guard.finish():
                    step_once(toy, guard, comm, meddle)
            except RunEnded as ended:
                run.ended = ended
        return toy

    path.mkdir(exist_ok=True)
    run.toys = [train(engine)] if engine else on_ranks(ranks, train)
    return run


def main(engine_name, folder, steps):
    """As one rank under mpirun, of which the last does not see the folder: resume, roll back once, and finish."""
    engine = start_engine(engine_name)
    fault = once(int(steps) - 2, lambda toy, guard, health: toy.tables[0].weights.fill(np.nan), engine.rank)
    run = run_tables(
        Path(folder), int(steps), blind={engine.world_size - 1} - {0}, meddle=fault, engine=engine
    )
    run.assert_ends_right(int(steps))
    if engine.rank == 0:
        print("resumed from", run.resumed_from, [incident.action for incident in run.state.incidents])
    engine.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
