"""Two towers with an in-batch softmax, on TensorFlow Recommenders. Run it with TF_USE_LEGACY_KERAS=1."""

import generated
import tensorflow as tf
import tensorflow_recommenders as tfrs

from evenkeel.monitor import ModelGuard

LEARNING_RATE = 0.1

tf.keras.utils.set_random_seed(1)
layers = tf.keras.layers
train, test, catalogue = (
    tf.data.Dataset.from_tensor_slices(
        {name: values.astype(str) if name in ("user", "item") else values for name, values in rows.items()}
    )
    for rows in generated.ratings()
)


def id_embedding(count):
    lookup = layers.StringLookup(vocabulary=[str(number) for number in range(count)])
    return tf.keras.Sequential([lookup, layers.Embedding(count + 1, 16)])


class Retriever(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.users, self.items = id_embedding(generated.USERS), id_embedding(generated.ITEMS)
        self.prices = tf.keras.Sequential([layers.Dense(16, input_shape=[1], kernel_initializer="zeros")])
        candidates = catalogue.batch(64).map(self.embed_items)
        self.task = tfrs.tasks.Retrieval(metrics=tfrs.metrics.FactorizedTopK(candidates, ks=[10]))

    def embed_items(self, rows):
        return self.items(rows["item"]) + self.prices(rows["price"][:, None])

    def compute_loss(self, rows, training=False):
        return self.task(self.users(rows["user"]), self.embed_items(rows), compute_metrics=not training)


model = Retriever()
model.compile(optimizer=tf.keras.optimizers.Adagrad(LEARNING_RATE))
batches = train.shuffle(2000, seed=1, reshuffle_each_iteration=False).batch(64).cache()
with ModelGuard(model) as guard:
    guard.fit(batches, epochs=3, validation_data=test.batch(256), verbose=2)

score = model.evaluate(test.batch(256), return_dict=True, verbose=0)[
    "factorized_top_k/top_10_categorical_accuracy"
]
print(f"recall@10 {score:.3f}")
