# Binary classification of numeric features: gamma rays and hadrons in the MAGIC telescope (R. K. Bock, UCI repository).
# The file needs a header with the columns x1 to x10 and label.
#
#   MAGIC=path/to/magic04 evenkeel run magic.yaml
ranks: 2

data:
  train: ${MAGIC}/magic04.data
  validation: 0.2
  label: {column: label, positive: g}

model:
  kind: classifier
  features:
    shape: {kind: numbers, columns: x1..x10}
    scales: {kind: numbers, columns: x1..x10, normalize: log}
  layers: [128, 128]
  dropout: 0.1

train:
  epochs: 30
  batch_size: 256
  optimizer: {kind: adam, learning_rate: 3e-3}
  schedule: cosine
