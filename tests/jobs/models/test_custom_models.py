import pytest

from evenkeel.monitor import InputError
from support.common import SMALL_LOG, brief, custom_job, events_of, train_here

PRICE = {"price": "number"}

STOCK_LAYERS = """
import keras
from keras import layers, ops

def build(features):
    inputs = {name: keras.Input(f.shape, dtype=f.dtype, name=name) for name, f in features.items()}
    user = layers.Embedding(features["user"].vocabulary_size, 8)(inputs["user"])
    seen = layers.Flatten()(inputs["history"])
    x = layers.Concatenate()([user, seen, inputs["item"], ops.expand_dims(inputs["price"], 1)])
    x = layers.Dense(32, kernel_regularizer=keras.regularizers.L2(1e-4))(x)
    x = layers.Dropout(0.2)(layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x)))
    return keras.Model(inputs, layers.Dense(1, activation="sigmoid")(x))

loss = keras.losses.BinaryCrossentropy(label_smoothing=0.1)
metrics = {"keras_auc": keras.metrics.AUC(num_thresholds=2000), "brier": lambda y, p: (y - p) ** 2}
"""


def model_with(expression):
    return f"""import keras, numpy as np, tensorflow as tf
class Model(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
    def call(self, inputs):
        x = inputs["price"][:, None]
        return {expression}
def build(features):
    return Model()
"""


@pytest.mark.long
def test_stock_layers_with_own_loss_and_metrics_roll_back_and_resume_exactly(tmp_path):
    features = {"user": "id", "item": {"kind": "id", "dim": 4}, **PRICE}
    features["history"] = {"kind": "ids", "table": "item", "pooling": "none"}
    job = custom_job(tmp_path, STOCK_LAYERS, features, output="probability")
    clean = train_here(job, tmp_path / "clean")
    metrics = clean["metrics"]["validation"]
    assert metrics["auc"] > 0.65
    assert metrics["keras_auc"] == pytest.approx(metrics["auc"], abs=0.002)
    assert 0.1 < metrics["brier"] < 0.25
    assert metrics["loss"] > metrics["logloss"]

    train_here(job, tmp_path / "run", "train.max_steps=33", inject=["nan-gradient@12"])
    disturbed = train_here(job, tmp_path / "run", inject=["nan-gradient@12", "nan-weight@47"])
    assert brief(disturbed) == [(12, "transient", "retry"), (47, "corruption", "rollback")]
    assert disturbed["weights_sha256"] == clean["weights_sha256"]


def test_an_op_that_xla_lacks_runs_as_a_graph(tmp_path):
    source = model_with("self.dense(tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape))")
    summary = train_here(custom_job(tmp_path, source, PRICE), tmp_path / "run", inject=["inf-gradient@9"])
    assert (summary["state"], brief(summary)) == ("finished", [(9, "transient", "retry")])
    assert [built.path for built in events_of(tmp_path / "run", "model_built")] == ["graph"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(features:\n", r"model.py, line 1:.*SyntaxError"),
        ("import keras\nimport no_such_thing\n", r"model.py, line 2:.*No module named 'no_such_thing'"),
        ("def build(features):\n    return features['prize']\n", r"model.py, line 2:.*KeyError: 'prize'"),
        ("x = 1\n", r"has no function build\(features\)"),
        ("def build(features):\n    pass\n", "build returned NoneType"),
        (model_with("self.dense(x) @ x"), r"model.py, line 8:\n    return self.dense\(x\) @ x"),
        (
            model_with("tf.concat([x, self.dense(x)], 1)"),
            r"one number a row. For 128 rows it gave shape \(128, 2\)",
        ),
        (model_with("self.dense(x)") + "loss = lambda y, z: tf.reduce_mean(y - z)", "not their mean"),
    ],
    ids=["syntax", "import", "build", "no build", "no model", "call", "output shape", "loss shape"],
)
def test_a_mistake_in_the_file_is_shown_with_the_users_line(tmp_path, source, message):
    with pytest.raises(InputError, match=f"(?s){message}") as raised:
        train_here(custom_job(tmp_path, source, PRICE), tmp_path / "run")
    assert "Traceback" not in str(raised.value)


@pytest.mark.parametrize(
    ("expression", "output", "message"),
    [
        ("tf.math.log(-1 - self.dense(x) ** 2)", "logit", "the output of Log in layer model, at "),
        ("3 * self.dense(x)", "probability", "probabilities outside 0 to 1"),
    ],
)
def test_a_fault_of_the_model_stops_the_run_and_blames_no_row(tmp_path, expression, output, message):
    summary = train_here(custom_job(tmp_path, model_with(expression), PRICE, output=output), tmp_path / "run")
    assert (summary["state"], brief(summary)) == ("diverged", [(1, "model", "stop")])
    (incident,) = summary["incidents"]
    assert incident["rows"] == []
    assert message in incident["message"]
    assert "fault is in the model" in incident["message"]

    (tmp_path / "model.py").write_text(model_with("keras.activations.sigmoid(self.dense(x))"))
    fixed = train_here(tmp_path / "job.yaml", tmp_path / "run")
    assert (fixed["state"], brief(fixed)) == ("finished", [])


def test_a_failed_check_numerics_is_a_bad_row_and_any_other_failed_op_is_an_error(tmp_path):
    columns = SMALL_LOG.columns()
    columns["price"][7] = -5
    features = {"price": {"kind": "number", "normalize": "none"}}
    data = {"train": "clicks.csv", "label": "clicked", "validation": 0, "order": "files"}
    # XLA ignores checks, and a NumPy function keeps the model out of XLA.
    root = "tf.ensure_shape(tf.numpy_function(np.sqrt, [x], tf.float32), x.shape)"
    job = custom_job(
        tmp_path,
        model_with(f"self.dense(tf.debugging.check_numerics({root}, 'root'))"),
        features,
        columns,
        data=data,
    )
    summary = train_here(job, tmp_path / "run", "train.max_steps=3")
    assert (summary["state"], brief(summary)) == ("finished", [(1, "data", "quarantine")])

    check = "tf.debugging.assert_non_negative(x, message='it had NaN')"
    source = model_with(f"[{check}, self.dense({root})][1]")
    job = custom_job(tmp_path / "other", source, features, columns, data=data)
    with pytest.raises(InputError, match=r"(?s)line 8.*InvalidArgumentError.*assertion failed.*it had NaN"):
        train_here(job, tmp_path / "other" / "run", "train.max_steps=3")
