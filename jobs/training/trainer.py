"""One rank's copy of the model: measures a step without changing anything, then applies it."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import chain

import keras
import numpy as np
import xxhash

from evenkeel.jobs.data.dataset import Dataset, ValidationSet
from evenkeel.jobs.data.features import Rows
from evenkeel.jobs.data.retrieval.candidates import TrainingCandidates
from evenkeel.jobs.embeddings.gradients import SparseGradient
from evenkeel.jobs.embeddings.tables import Embeddings
from evenkeel.jobs.evaluation.evaluator import Report, evaluate
from evenkeel.jobs.evaluation.predictor import Predictor
from evenkeel.jobs.execution.network import Network, PassResult
from evenkeel.jobs.execution.weights import Weights, views
from evenkeel.jobs.models import build_model
from evenkeel.jobs.models.batches import NO_KEYS, Batch, SplitBatch, with_dummy_features
from evenkeel.jobs.models.bundle import TaskOutput
from evenkeel.jobs.models.penalty import EmbeddingPenalty
from evenkeel.jobs.models.unknown_ids import UnknownIdBatcher
from evenkeel.jobs.optim.kernels import sum_of_squares
from evenkeel.jobs.optim.optimizer import Optimizers
from evenkeel.jobs.optim.schedule import EVALUATIONS_KEY, EvaluationHistory, scheduled_learning_rate
from evenkeel.jobs.spec.job import Job
from evenkeel.jobs.training.exchange import Exchange
from evenkeel.jobs.training.output_health import measure_outputs, measure_tasks
from evenkeel.jobs.training.warm_start import WarmStart
from evenkeel.monitor import Health
from evenkeel.monitor.checkpoints.format import Notes
from evenkeel.monitor.common.arrays import Array, Arrays
from evenkeel.monitor.distributed.communicator import Communicator
from evenkeel.monitor.health.step_stats import Slot, slot_width
from evenkeel.monitor.health.update_ratio import layer_of, update_ratios


class Trainer:
    """The constructor, `reset`, `evaluate`, `weights_sha256`, `watch_update` and the methods of a step are collective.

    Any other collective must go through `comm`, where waiting ranks answer the look-ups of sharded tables.
    """

    def __init__(
        self,
        job: Job,
        data: Dataset,
        comm: Communicator,
        capacity: int,
        like: Batch | None = None,
        warm_start: WarmStart | None = None,
        sharded: Collection[str] = (),
    ) -> None:
        """Build the model, with the tables named in `sharded` split over the ranks.

        With `like`, it runs batches of that shape and not the batcher's.
        """
        self.job, self.data, self.capacity = job, data, capacity
        self.candidates = TrainingCandidates(job.model, data)
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(job.seed)
        bundle = build_model(job.model, data.layout, data.classes, data.positive_share)
        self.weights, self.batcher = Weights(bundle.model), bundle.batcher(data, capacity)
        if rates := job.model.unknown_rates():
            item_features = bundle.towers["item"].features if bundle.towers else []
            self.batcher = UnknownIdBatcher(self.batcher, rates, item_features)
        self._penalty = EmbeddingPenalty(job.train.optimizer, data)
        blank = with_dummy_features(Rows.blank(data.layout, capacity))
        example = (
            with_dummy_features(like) if like else self.batcher.isolated_batch(1, blank, blank[:0], capacity)
        )
        self.network = Network(bundle, self.weights, data.layout, example)
        self._optimizers = Optimizers(job.train)
        self.embeddings = self._build_embeddings(comm, sharded)
        self.comm = self.embeddings.comm
        for table in self.embeddings.tables:
            table.id_of = partial(data.features.id_of, table.name)
        self.predict = Predictor(bundle, self.weights, data.layout, self.embeddings.look_up, capacity)
        sizes = len(self.weights.dense), len(self.network.moving)
        self.tasks = list(bundle.tasks)
        self._exchange = Exchange(comm, *sizes, slot_width(self.tasks), self.embeddings.replicated_dims)
        # Matrices decay, and biases and scales do not. To the optimizer each group is a table of one row.
        groups = {"matrices": slice(self.weights.decaying), "vectors": slice(self.weights.decaying, None)}
        self._groups = {
            name: (self.weights.dense[None, s], self._exchange.dense[None, s]) for name, s in groups.items()
        }
        self._slots = {
            name: self._optimizers.dense.slots_for(weights) for name, (weights, _) in self._groups.items()
        }
        self.evaluations = EvaluationHistory()
        self._warm_start = warm_start
        self.parent_updates = warm_start.parent.updates if warm_start else 0
        """How many updates the optimizer's slots saw before this run, for Adam's bias correction."""
        self.outputs: Array = np.empty(0, np.float32)
        """The model's outputs for the rows of the last `compute`."""
        self.last_result: PassResult | None = None
        self.last_split_batch: SplitBatch | None = None
        """The batch of the last `compute`, if the ranks divided the step's work."""
        self._waited_for_messages = 0.0
        self._sparse: list[SparseGradient] = []
        self._used_rows: list[Array] = [np.empty(0, np.int32) for _ in self.embeddings.tables]
        self._nonfinite_weights = self._expected_digest = 0

    def compute(self, step: int, rows: Rows, quarantined: Array = NO_KEYS) -> Health:
        """Run forward and backward for a step, and leave the gradients ready for `exchange_gradients`.

        `quarantined` holds the keys of quarantined rows, which must not come back as negatives.
        """
        return self.compute_trial(step, rows, quarantined)

    def compute_trial(self, step: int, rows: Rows, quarantined: Array) -> Health:
        """Run `compute` for a trial step, which is not part of the run, so fault injection does not override it."""
        exchange = self._exchange
        split = self.last_split_batch = self.split_batch(step, rows, quarantined)
        if len(rows):
            batch = split or self.batcher.batch(step, rows, quarantined)
            result = self.last_result = self.forward_backward(step, batch)
            health, sparse = self.measure_health(result, batch, len(rows))
            self.outputs = result.outputs[: len(rows)]
            exchange.dense[:] = result.dense_grads
            if len(result.moved) and not health.nonfinite_state:
                exchange.moves[:] = (result.moved - self.weights.state[self.network.moving]) * health.weight
        else:
            health, self.outputs = Health(), self.outputs[:0]
            sparse = self.embeddings.gradients(rows.ids, self.run_without_rows(rows, split))
            exchange.dense[:], exchange.moves[:] = 0, 0
        if split is not None and split.messages:
            self._waited_for_messages += split.messages.waited_seconds
        self._used_rows = [own.rows for own in sparse]
        self._sparse = self.embeddings.send_to_owners(sparse)
        digest = self._digest()
        return health._replace(
            nonfinite_weights=self._nonfinite_weights,
            weights_altered=digest != self._expected_digest or self.embeddings.has_altered_rows(self._sparse),
            weights_digest=digest,
        )

    @property
    def waited_seconds(self) -> float:
        """The time so far that `compute` has spent in collectives."""
        return self.embeddings.waited_seconds + self._waited_for_messages

    def split_batch(self, step: int, rows: Rows, quarantined: Array) -> SplitBatch | None:
        """Return this rank's part of the step, if the ranks can divide its work. Collective."""
        return (
            self.batcher.split_batch(step, rows, quarantined, self.comm) if self.network.uses_numpy else None
        )

    def run_without_rows(self, no_rows: Rows, split: SplitBatch | None) -> Array:
        """Take part in the collectives of the other ranks' passes, and return the embeddings of no rows."""
        embedded = self.embeddings.look_up(no_rows.ids)
        if split is not None and split.messages:
            split.messages.exchange_nothing()
        return embedded

    def forward_backward(self, step: int, batch: Batch, rank: int | None = None) -> PassResult:
        """Run a batch with the random numbers that `rank`, or else this rank, has in the step."""
        embedded = self.embeddings.look_up(batch.ids)
        result = self.network.gradients(embedded, batch, self.seed_of(step, rank))
        grads = self._penalty.add_gradients(result.embedding_grads, embedded, batch)
        return result._replace(embedding_grads=grads)

    def measure_health(
        self, result: PassResult, batch: Batch, live: int
    ) -> tuple[Health, list[SparseGradient]]:
        sparse = self.embeddings.gradients(batch.ids, result.embedding_grads)
        # In float32, as the optimizer squares them: what would overflow there is not finite here.
        with np.errstate(all="ignore"):
            squares = sum(float(np.vdot(g, g)) for g in (result.dense_grads, *(s.sums for s in sparse)))
        bundle = self.network.bundle
        kind = TaskOutput(bundle.output, self.network.is_log_loss)
        health = measure_outputs(kind, result.outputs, batch.labels, batch.weights, batch, live)._replace(
            loss=float(result.loss),
            gradient_norm=math.sqrt(squares),
            nonfinite_state=len(result.moved) and int(np.count_nonzero(~np.isfinite(result.moved))),
            statistics_growth=self.network.variance_growth(result.moved),
        )
        return health.with_tasks(measure_tasks(bundle.tasks, result.tasks, batch, live)), sparse

    def exchange_gradients(self, slot: tuple[float, ...]) -> Array:
        """Sum the dense gradients over the ranks. Returns every rank's slot."""
        replicated, owned = self.embeddings.split(self._sparse)
        squares = sum(_squares(own.sums for own in owned)) if self.job.train.optimizer.clip_norm else 0.0
        self._exchange.all_reduce(slot, replicated, squares)
        return self._exchange.slots

    def update(self, step: int, learning_rate: float) -> None:
        exchange = self._exchange
        weight = sum(exchange.slots[:, Slot.WEIGHT].tolist())
        if not weight:
            return
        replicated = self.embeddings.merged(exchange.sparse_by_rank())
        sums = [exchange.dense, *(gradient.sums for gradient in replicated)]
        squares = chain(_squares(sums), exchange.shard_squares.tolist())
        self._optimizers.begin(self.parent_updates + step, learning_rate, weight, squares)
        self._nonfinite_weights = self.embeddings.update(replicated, self.embeddings.split(self._sparse)[1])
        for name, (weights, gradients) in self._groups.items():
            self._nonfinite_weights += self._optimizers.dense.update(
                weights, self._slots[name], gradients, decays=name == "matrices"
            )
        if len(exchange.moves):
            self.weights.state[self.network.moving] += exchange.moves / weight
        self._expected_digest = self._digest()

    def watch_update(self) -> Callable[[], dict[str, float]]:
        dense = self.weights.dense.copy()
        rows = [own.copy() for own in self._used_rows]
        tables = self.embeddings.read_weights(rows)

        def ratios() -> dict[str, float]:
            variables = self.weights.trainable
            before, after = views(dense, variables), views(self.weights.dense, variables)
            updated = self.embeddings.read_weights(rows)
            return update_ratios(
                [
                    *((layer_of(own.path), before(own), after(own)) for own in variables),
                    *((f"table/{name}", old, updated[name]) for name, old in tables.items()),
                ]
            )

        return ratios

    def evaluate(self, validation: ValidationSet) -> Report:
        """Compute the metrics of a validation set with the current weights. Collective."""
        return evaluate(self.predict, validation, self.comm, self.candidates, self.job.data.slices)

    def seed_of(self, step: int, rank: int | None = None) -> int:
        rank = self.comm.rank if rank is None else rank
        # The NumPy pass mixes in each row's key or item, so that its masks do not depend on the number of ranks.
        rank = 0 if self.network.uses_numpy else rank
        return xxhash.xxh32_intdigest(b"%d %d" % (step, rank), self.job.seed) >> 1

    def weights_sha256(self) -> str | None:
        """Return the hash of all weights on rank 0, and None elsewhere. It does not depend on the tables' placement."""
        digest = hashlib.sha256()
        for array in chain(self.weights.arrays().values(), self.embeddings.stream_weights()):
            if self.comm.rank == 0:
                digest.update(array.reshape(-1).data)
        return digest.hexdigest() if self.comm.rank == 0 else None

    def arrays(self) -> Arrays:
        slots = {f"slots/dense/{name}": slots for name, slots in self._slots.items()}
        return self.weights.arrays() | slots | self.embeddings.arrays()

    def notes(self) -> Notes:
        return {EVALUATIONS_KEY: asdict(self.evaluations)}

    def restore(self, arrays: Arrays, notes: Notes) -> None:
        for name, own in self.arrays().items():
            np.copyto(own, arrays[name])
        self._start_from(EvaluationHistory(**notes[EVALUATIONS_KEY]))

    def reset(self, *, new_ids_are_unknown: bool = False) -> None:
        self.weights.reset()
        # A model file may draw its first weights from a source that the seed does not reach.
        self.comm.broadcast(self.weights.dense)
        self.comm.broadcast(self.weights.state)
        tables = [str(self.data.layout.features[name].table) for name in self.job.model.unknown_rates()]
        self.embeddings.reset(self.job.seed, self.data.pretrained, trained_unknown=tables)
        for slots in self._slots.values():
            self._optimizers.dense.reset(slots)
        if self._warm_start:
            self._warm_start.load_into(
                self.arrays(), self.embeddings.tables, new_ids_are_unknown=new_ids_are_unknown
            )
            for table in self.embeddings.tables if self.network.bundle.sums_features else ():
                if table.name in self._warm_start.new_features and table.name not in self.data.pretrained:
                    table.weights[:] = 0
        self._start_from(EvaluationHistory())

    def learning_rate(self, step: int) -> float:
        return scheduled_learning_rate(
            self.job.train,
            step,
            steps_per_epoch=self.data.order.steps_per_epoch,
            last_step=self.data.last_step,
            plateaus=self.evaluations.plateaus,
        )

    def rows_in(self, steps: range) -> int:
        return sum(map(self.data.order.rows_in, steps))

    def _build_embeddings(self, comm: Communicator, sharded: Collection[str]) -> Embeddings:
        return Embeddings(self.data.layout, self._optimizers.tables, comm, sharded)

    def _start_from(self, evaluations: EvaluationHistory) -> None:
        self.evaluations = evaluations
        self._nonfinite_weights, self._expected_digest = 0, self._digest()

    def _digest(self) -> int:
        """Hash the dense weights. The tables are too large to hash each step, so their rows have checksums."""
        return xxhash.xxh3_64_intdigest(self.weights.dense.data) >> 40


def _squares(parts: Iterable[Array]) -> Iterator[float]:
    return (sum_of_squares(part.reshape(-1)) for part in parts)
