name: released
data: {train: pairs.csv, validation: 0.2, cache: cache}
model:
  kind: seq2seq
  input: digits
  target: reversed
  embedding_dim: 2
  units: 2
train:
  max_steps: 10
  batch_size: 16
  optimizer: {kind: adam, learning_rate: 0.02, epsilon: 1e-3}
checkpoint: {every_steps: 10, keep: 1}
metrics: {tensorboard: false}
