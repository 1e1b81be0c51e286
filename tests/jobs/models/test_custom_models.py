import pytest

from evenkeel.monitor import InputError
from support.common import brief, custom_job, events_of, train_here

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


def test_stock_layers_with_own_loss_and_metrics_roll_back_and_resume_exactly(tmp_path):
    features = {"user": "id", "item": {"kind": "id", "dim": 4}, **PRICE}
    features["history"] = {"kind": "ids", "table": "item", "pooling": "none"}
    job = custom_job(tmp_path, STOCK_LAYERS, features, output="probability")
    clean = train_here(job, tmp_path / "clean")
    scores = clean["metrics"]["validation"]
    assert scores["auc"] > 0.65
    assert scores["keras_auc"] == pytest.approx(scores["auc"], abs=0.002)
    assert 0.1 < scores["brier"] < 0.25
    assert scores["loss"] > scores["logloss"]

    train_here(job, tmp_path / "run", "train.max_steps=33", inject=["nan-gradient@12"])
    disturbed = train_here(job, tmp_path / "run", inject=["nan-gradient@12", "nan-weight@47"])
    assert brief(disturbed) == [(12, "transient", "retry"), (47, "corruption", "rollback")]
    assert disturbed["weights_sha256"] == clean["weights_sha256"]


def test_an_op_that_xla_lacks_runs_as_a_graph(tmp_path):
    source = model_with("self.dense(tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape))")
    summary = train_here(custom_job(tmp_path, source, PRICE), tmp_path / "run", inject=["inf-gradient@9"])
    assert (summary["state"], brief(summary)) == ("finished", [(9, "transient", "retry")])
    assert any("runs as a graph" in notice.message for notice in events_of(tmp_path / "run", "notice"))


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
    ("expression", "output", "told"),
    [
        ("tf.math.log(-1 - self.dense(x) ** 2)", "logit", "the output of Log in layer model, at "),
        ("3 * self.dense(x)", "probability", "probabilities outside 0 to 1"),
    ],
)
def test_a_fault_of_the_model_stops_the_run_and_blames_no_row(tmp_path, expression, output, told):
    summary = train_here(custom_job(tmp_path, model_with(expression), PRICE, output=output), tmp_path / "run")
    assert (summary["state"], brief(summary)) == ("diverged", [(1, "model", "stop")])
    (incident,) = summary["incidents"]
    assert incident["rows"] == []
    assert told in incident["message"]
    assert "fault is in the model" in incident["message"]

    (tmp_path / "model.py").write_text(model_with("keras.activations.sigmoid(self.dense(x))"))
    mended = train_here(tmp_path / "job.yaml", tmp_path / "run")
    assert (mended["state"], brief(mended)) == ("finished", [])
