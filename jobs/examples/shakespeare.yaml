# A language model over characters, for any plain text file.
#
#   TEXT=path/to/input.txt evenkeel run shakespeare.yaml
#   evenkeel generate runs/shakespeare --prompt "ROMEO:" --temperature 0.7
ranks: 2

data:
  train: ${TEXT}
  validation: 0.05

model:
  kind: language_model
  tokens: characters
  window: 64
  cell: gru
  layers: [192]

train:
  epochs: 3
  batch_size: 64
  optimizer: {kind: adam, learning_rate: 1e-2, clip_norm: 1}
  schedule: cosine
  evaluate_every_steps: 100
