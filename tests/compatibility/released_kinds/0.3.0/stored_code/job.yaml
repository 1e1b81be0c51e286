name: released
data: {train: log.csv, validation: held_out.csv, label: clicked, cache: cache}
model:
  kind: custom
  file: model.py
  features: {user: id, item: {kind: id, dim: 2}, price: {kind: number, normalize: none}}
train:
  max_steps: 10
  batch_size: 16
  optimizer: {kind: adam, learning_rate: 0.02, epsilon: 1e-3}
checkpoint: {every_steps: 10, keep: 1}
metrics: {tensorboard: false}
