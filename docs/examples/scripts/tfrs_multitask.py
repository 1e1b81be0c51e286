"""Retrieval and ratings from shared embeddings, on TensorFlow Recommenders. Run it with TF_USE_LEGACY_KERAS=1."""

import generated
import tensorflow as tf
import tensorflow_recommenders as tfrs

from evenkeel.monitor import ModelGuard

LEARNING_RATE = 0.1

tf.keras.utils.set_random_seed(1)
layers = tf.keras.layers
train, test, _ = map(tf.data.Dataset.from_tensor_slices, generated.ratings())


class Recommender(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.users, self.items = layers.Embedding(generated.USERS, 16), layers.Embedding(generated.ITEMS, 16)
        self.head = tf.keras.Sequential([layers.Dense(64, "relu"), layers.Dense(1)])
        error = tf.keras.metrics.RootMeanSquaredError("rmse")
        self.rating = tfrs.tasks.Ranking(loss=tf.keras.losses.MeanSquaredError(), metrics=[error])
        candidates = tf.data.Dataset.range(generated.ITEMS).batch(64).map(self.items)
        self.retrieval = tfrs.tasks.Retrieval(metrics=tfrs.metrics.FactorizedTopK(candidates, ks=[10]))

    def compute_loss(self, rows, training=False):
        users, items = self.users(rows["user"]), self.items(rows["item"])
        predicted = self.head(tf.concat([users, items, rows["price"][:, None]], axis=1))
        retrieval_loss = self.retrieval(users, items, compute_metrics=not training)
        return self.rating(labels=rows["stars"], predictions=predicted) + 0.02 * retrieval_loss


model = Recommender()
model.compile(optimizer=tf.keras.optimizers.Adagrad(LEARNING_RATE))
with ModelGuard(model) as guard:
    guard.fit(train.batch(32).cache(), epochs=4, verbose=2)

metrics = model.evaluate(test.batch(256), return_dict=True, verbose=0)
score = metrics["rmse"]
print(f"RMSE {score:.3f}, recall@10 {metrics['factorized_top_k/top_10_categorical_accuracy']:.3f}")
