name: released
data: {train: log.csv, validation: held_out.csv, label: size, cache: cache}
model:
  kind: classifier
  features: {words: text, price: {kind: number, buckets: 3}}
  embedding_dim: 2
  layers: [3]
train:
  max_steps: 10
  batch_size: 16
  optimizer: {kind: adam, learning_rate: 0.02, epsilon: 1e-3}
checkpoint: {every_steps: 10, keep: 1}
metrics: {tensorboard: false}
