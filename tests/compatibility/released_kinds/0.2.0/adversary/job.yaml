name: released
data: {train: log.csv, validation: held_out.csv, label: clicked, cache: cache}
model:
  kind: classifier
  features: {x: {kind: numbers, columns: [price, time]}}
  layers: [3]
  adversary: {column: site, layers: [2]}
train:
  max_steps: 10
  batch_size: 16
  optimizer: {kind: sgd, learning_rate: 0.3}
checkpoint: {every_steps: 10, keep: 1}
metrics: {tensorboard: false}
