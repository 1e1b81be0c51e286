"""Predicts ratings, on TensorFlow Recommenders. Run it with TF_USE_LEGACY_KERAS=1."""

import generated
import tensorflow as tf
import tensorflow_recommenders as tfrs

from evenkeel.monitor import ModelGuard

LEARNING_RATE = 0.1

tf.keras.utils.set_random_seed(1)
layers = tf.keras.layers
train, test, _ = map(tf.data.Dataset.from_tensor_slices, generated.ratings())


class Ranker(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.users = layers.Embedding(generated.USERS, 16)
        self.items = layers.Embedding(
            generated.ITEMS, 16, embeddings_regularizer=tf.keras.regularizers.L2(1e-5)
        )
        self.head = tf.keras.Sequential([layers.Dense(64, "relu"), layers.Dense(32, "relu"), layers.Dense(1)])
        error = tf.keras.metrics.RootMeanSquaredError("rmse")
        self.task = tfrs.tasks.Ranking(loss=tf.keras.losses.MeanSquaredError(), metrics=[error])

    def call(self, rows):
        parts = [self.users(rows["user"]), self.items(rows["item"]), rows["price"][:, None]]
        return self.head(tf.concat(parts, axis=1))

    def compute_loss(self, rows, training=False):
        stars = rows.pop("stars")
        return self.task(labels=stars, predictions=self(rows))


model = Ranker()
model.compile(optimizer=tf.keras.optimizers.Adagrad(LEARNING_RATE))
with ModelGuard(model) as guard:
    guard.fit(train.shuffle(2000, seed=1).batch(32), epochs=5, verbose=2)

score = model.evaluate(test.batch(256), return_dict=True, verbose=0)["rmse"]
print(f"RMSE {score:.3f}")
