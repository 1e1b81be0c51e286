name: released
data: {train: log.csv, validation: held_out.csv, label: clicked, cache: cache}
model:
  kind: dssm
  user: {user: id}
  item: {item: id, price: number}
  embedding_dim: 2
  layers: [3]
train:
  init_from: accepted
  max_steps: 10
  batch_size: 16
  optimizer: {kind: adam, learning_rate: 0.02, epsilon: 1e-3}
checkpoint: {every_steps: 10, keep: 1}
metrics: {tensorboard: false}
accept: {at_most: {logloss: 5}, max_drop: {auc: 0.9}}
