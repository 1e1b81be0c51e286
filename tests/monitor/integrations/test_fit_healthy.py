"""On healthy data, `guard.fit` gives the weights, the history and the calls of callbacks that `model.fit` gives."""

import numpy as np
import pytest
import tensorflow as tf

from evenkeel.monitor import InputError
from support.common import brief, summary_of
from support.keras_scripts import (
    X,
    Y,
    assert_same_history,
    assert_same_weights,
    both_versions,
    classifier,
    gan,
    guard_of,
    guarded_fit,
    once,
)

long = pytest.mark.long


def recorder(keras, calls):
    class Recorder(keras.callbacks.Callback):
        pass

    for part in ("train", "test", "epoch", "train_batch", "test_batch"):
        for hook in (f"on_{part}_begin", f"on_{part}_end"):

            def record(self, *given, hook=hook, **options):
                calls.append((hook, *(own for own in given if isinstance(own, int))))

            setattr(Recorder, hook, record)
    return Recorder()


def compare(keras, run_dir, make_model, make_options, tolerance=0.0):
    """Return the guarded model, once it has proven equal to its unguarded twin."""
    results = []
    for is_guarded in (False, True):
        model, options, calls = make_model(), {"epochs": 2, "verbose": 0} | make_options(), []
        options["callbacks"] = [*options.get("callbacks", ()), recorder(keras, calls)]
        history = guarded_fit(model, run_dir, **options) if is_guarded else model.fit(**options)
        results.append((model, history, calls))
    (bare, bare_history, bare_calls), (model, history, calls) = results
    assert brief(summary_of(run_dir)) == []
    assert_same_weights(model, bare, tolerance)
    assert_same_history(history, bare_history, tolerance)
    assert calls == bare_calls
    return model


@both_versions
@pytest.mark.long
def test_shuffled_arrays_with_dropout_batch_norm_weights_and_a_split(tmp_path, keras):
    layers = keras.layers.BatchNormalization, lambda: keras.layers.Dropout(0.2)
    compare(
        keras,
        tmp_path,
        lambda: classifier(keras, None, *layers, metrics=[keras.metrics.AUC(name="auc")]),
        lambda: {"x": X, "y": Y, "validation_split": 0.2, "class_weight": {0: 1.0, 1: 2.0}},
    )
    assert set(summary_of(tmp_path)["metrics"]["validation"]) == {"loss", "auc"}


@long
@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
def test_a_step_of_keras_2_may_pop_its_label_from_the_batch(tmp_path, keras, is_eager):
    class Popping(keras.Sequential):
        def train_step(self, rows):
            labels = rows.pop("y")
            return super().train_step((rows["x"], labels))

    def make_model():
        keras.utils.set_random_seed(0)
        model = Popping([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=is_eager)
        return model

    batches = tf.data.Dataset.from_tensor_slices({"x": X, "y": Y}).batch(110)
    compare(keras, tmp_path, make_model, lambda: {"x": batches, "shuffle": False})


@long
@both_versions
def test_every_stock_callback_with_several_steps_per_execution(tmp_path, keras):
    def options():
        stock, folder = keras.callbacks, tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        callbacks = [
            stock.BackupAndRestore(str(folder / "backup")),
            stock.CSVLogger(str(folder / "log.csv")),
            stock.EarlyStopping(min_delta=0.05, patience=2, restore_best_weights=True),
            stock.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            stock.ModelCheckpoint(
                str(folder / "best.weights.h5"), save_best_only=True, save_weights_only=True
            ),
            stock.ReduceLROnPlateau(min_delta=0.05, patience=1),
            stock.TerminateOnNaN(),
        ]
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(100).batch(32)
        return {"x": data, "validation_data": (X, Y), "epochs": 8, "callbacks": callbacks, "verbose": 2}

    compare(keras, tmp_path / "run", lambda: classifier(keras, steps_per_execution=4), options)


@long
@both_versions
def test_a_model_with_a_schedule_can_be_saved_during_fit_and_loaded_without_the_guard(tmp_path, keras):
    def model():
        return classifier(keras, keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 30)))

    path = str(tmp_path / "model.keras")
    options = {"x": X, "y": Y, "callbacks": [keras.callbacks.ModelCheckpoint(path)]}
    # The factor for cuts changes how TensorFlow folds the schedule's constants, and so the last bit.
    guarded = compare(keras, tmp_path / "run", model, lambda: options, tolerance=1e-6)
    loaded = keras.models.load_model(path)
    assert loaded.optimizer.get_config()["learning_rate"]["class_name"] == "CosineDecay"
    assert_same_weights(loaded, guarded)


@long
@both_versions
@pytest.mark.parametrize("run_eagerly", [False, True], ids=["graph", "eager"])
def test_a_gan_whose_step_uses_its_own_update(tmp_path, keras, run_eagerly):
    compare(keras, tmp_path, lambda: gan(keras, run_eagerly=run_eagerly), lambda: {"x": X[:96]})


@long
@both_versions
def test_a_step_that_loss_scaling_skips_is_no_fault(tmp_path, keras):
    def model():
        scaling = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam(0.01), initial_scale=2.0**22)
        return classifier(keras, scaling, lambda: keras.layers.Dense(8, dtype="mixed_float16"))

    optimizer = compare(keras, tmp_path, model, lambda: {"x": X, "y": Y}).optimizer
    assert float(optimizer.dynamic_scale if keras.__name__ == "keras" else optimizer.loss_scale) < 2.0**22


@long
@both_versions
def test_an_unbuilt_model_with_text_inputs_and_an_embedding_from_a_generator(tmp_path, keras):
    class Ranker(keras.Model):
        def __init__(self):
            super().__init__()
            self.look_up = keras.layers.StringLookup(vocabulary=list("abc"))
            self.table, self.head = keras.layers.Embedding(4, 3), keras.layers.Dense(1)

        def call(self, features):
            return self.head(self.table(self.look_up(features["id"])))

    def model():
        keras.utils.set_random_seed(0)
        model = Ranker()
        legacy = keras.__name__ == "tf_keras"
        model.compile((keras.optimizers.legacy if legacy else keras.optimizers).Adagrad(0.1), "mse")
        return model

    def options():
        batches = (({"id": tf.constant(list("abcdab"))}, Y[step : step + 6]) for step in range(20))
        return {"x": batches, "steps_per_epoch": 5}

    compare(keras, tmp_path, model, options)


@long
def test_a_multi_optimizer_under_xla(tmp_path, keras):
    def model():
        by_name = keras.optimizers.OptimizerMap(
            keras.optimizers.Adam(0.01), {".*bias": keras.optimizers.SGD(0.1)}
        )
        return classifier(keras, keras.optimizers.MultiOptimizer(by_name), jit_compile=True)

    # XLA fuses the backward pass with the update, and the guard comes between them.
    compare(keras, tmp_path, model, lambda: {"x": X[:320], "y": Y[:320]}, tolerance=1e-6)


@long
@both_versions
def test_fine_tuning_in_two_stages_and_its_rerun(tmp_path, keras):
    def script(fit, model):
        model.layers[0].trainable = False
        model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
        first, between = fit(X, Y, epochs=2, verbose=0), model.get_weights()
        model.layers[0].trainable = True
        model.compile(keras.optimizers.SGD(0.01), "binary_crossentropy")
        return first, between, fit(X, Y, initial_epoch=2, epochs=3, verbose=0)

    bare = classifier(keras)
    expected = script(bare.fit, bare)
    for _ in ("first launch", "rerun"):
        model = classifier(keras)
        with guard_of(model, tmp_path) as guard:
            first, between, second = script(guard.fit, model)
        assert_same_weights(model, bare)
        assert_same_history(first, expected[0])
        assert_same_history(second, expected[2])
        np.testing.assert_array_equal(between[-1], expected[1][-1])
        assert (summary_of(tmp_path)["state"], summary_of(tmp_path)["step"]) == ("finished", 33)


@long
def test_two_guards_without_a_run_folder_train_two_models(tmp_path, keras, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = [classifier(keras, keras.optimizers.SGD(rate)) for rate in (0.1, 0.2)]
    for model in models:
        guarded_fit(model, None, X, Y)
    bare = classifier(keras, keras.optimizers.SGD(0.2))
    bare.fit(X, Y, verbose=0)
    assert_same_weights(models[1], bare)


@long
def test_a_callback_that_takes_the_guard_out_is_refused(tmp_path, keras):
    recompile = once(keras, "on_epoch_begin", 1, lambda model: model.make_train_function(force=True))
    with pytest.raises(InputError, match="replaced the model's train_function"):
        guarded_fit(classifier(keras), tmp_path, X, Y, callbacks=[recompile])


@long
@both_versions
def test_a_vocabulary_that_was_adapted_is_no_variable(tmp_path, keras):
    words = np.array([" ".join("ab"[int(value > 0)] for value in row) for row in X])

    def model():
        keras.utils.set_random_seed(0)
        text = keras.layers.TextVectorization(output_mode="count")
        text.adapt(words)
        model = keras.Sequential([text, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def options():
        stop = keras.callbacks.EarlyStopping("loss", mode="min", restore_best_weights=True)
        return {"x": tf.data.Dataset.from_tensor_slices((words, Y)).batch(32), "callbacks": [stop]}

    compare(keras, tmp_path, model, options)


@long
@pytest.mark.parametrize("lowest", [-np.inf, tf.float32.min])
def test_a_mask_in_the_weights_and_the_logits_is_no_fault(tmp_path, keras, lowest):
    class Mask(keras.layers.Layer):
        def build(self, shape):
            values = keras.initializers.Constant([0.0, 0.0, lowest])
            self.mask = self.add_weight(shape=(3,), initializer=values, trainable=False)

        def call(self, logits):
            return logits + self.mask

    def model():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), Mask()])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    compare(keras, tmp_path, model, lambda: {"x": X, "y": Y, "validation_data": (X, Y)})
