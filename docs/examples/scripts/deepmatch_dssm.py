"""DeepMatch's DSSM with an in-batch softmax, fitted on arrays. Run it with TF_USE_LEGACY_KERAS=1."""

import generated
import numpy as np
import tensorflow as tf
from deepctr.feature_column import DenseFeat, SparseFeat
from deepmatch.models import DSSM
from deepmatch.utils import NegativeSampler, sampledsoftmaxloss

from evenkeel.monitor import ModelGuard

LEARNING_RATE = 0.003

tf.keras.utils.set_random_seed(1)
train, test, catalogue = generated.ratings()
sampler = NegativeSampler("inbatch", num_sampled=63, item_name="item", item_count=[1] * generated.ITEMS)
model = DSSM(
    [SparseFeat("user", generated.USERS, 16)],
    [SparseFeat("item", generated.ITEMS, 16), DenseFeat("price", 1)],
    temperature=0.2,
    sampler_config=sampler,
)
model.compile(optimizer=tf.keras.optimizers.Adam(LEARNING_RATE), loss=sampledsoftmaxloss)
inputs = {name: train[name] for name in ("user", "item", "price")}
with ModelGuard(model) as guard:
    guard.fit(inputs, np.ones(len(train["user"])), batch_size=64, epochs=4, verbose=2)

users = tf.keras.Model(model.user_input, model.user_embedding).predict(test["user"], verbose=0)
items = tf.keras.Model(model.item_input, model.item_embedding).predict(catalogue, verbose=0)
best_ten = np.argsort(-users @ items.T)[:, :10]
score = (best_ten == test["item"][:, None]).any(axis=1).mean()
print(f"recall@10 {score:.3f}")
