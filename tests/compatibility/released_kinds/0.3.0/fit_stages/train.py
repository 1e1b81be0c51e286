import json
import signal
from pathlib import Path

import keras
import numpy as np

from evenkeel.monitor import ModelGuard

features = np.sin(np.arange(32 * 3) ** 2).reshape(32, 3).astype("float32")
labels = (features[:, :1] > features[:, 1:2]).astype("float32")
base = keras.layers.Dense(3, "tanh", trainable=False)
model = keras.Sequential([keras.Input((3,)), base, keras.layers.Dense(1, "sigmoid")])


def stop_on_request(epoch, logs):
    # The guard takes one more step after a request to stop.
    if epoch == 2 and Path("stop-early").exists():
        signal.raise_signal(signal.SIGUSR1)


def fit(guard, **options):
    model.compile(keras.optimizers.Adam(0.02, epsilon=1e-3), "binary_crossentropy", jit_compile=False)
    guard.fit(features, labels, batch_size=16, shuffle=False, verbose=0, **options)


settings = {"checkpoint": {"every_steps": 10, "keep": 1}, "metrics": {"tensorboard": False}}
with ModelGuard(model, run_dir="run", **settings) as guard:
    fit(guard, epochs=2)
    Path("predictions.json").write_text(json.dumps(model(features[:16]).numpy().ravel().tolist()) + "\n")
    base.trainable = True
    early_stopping = keras.callbacks.EarlyStopping("loss", patience=8, restore_best_weights=True)
    fit(guard, epochs=8, callbacks=[early_stopping, keras.callbacks.LambdaCallback(None, stop_on_request)])
