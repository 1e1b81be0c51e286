name: released
data: {train: book.txt, validation: 0.2, cache: cache}
model:
  kind: language_model
  window: 6
  cell: gru
  embedding_dim: 2
  layers: [3]
train:
  max_steps: 10
  batch_size: 16
  optimizer: {kind: adam, learning_rate: 0.02, epsilon: 1e-3}
checkpoint: {every_steps: 10, keep: 1}
metrics: {tensorboard: false}
