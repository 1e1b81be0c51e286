# A seq2seq model that reverses strings of digits. The metric `exact` is the exact-match accuracy on unseen strings.
#
#   python -m evenkeel.jobs.examples.generated digits .
#   evenkeel run reversal.yaml
#   evenkeel generate runs/reversal --prompt 31415926
ranks: 2

data:
  train: digits.csv
  validation: 0.1

model:
  kind: seq2seq
  input: digits
  target: reversed
  embedding_dim: 16
  units: 64

train:
  epochs: 5
  batch_size: 128
  optimizer: {kind: adam, learning_rate: 1e-2, clip_norm: 1}
  schedule: {kind: plateau, patience: 1}
  evaluate_every_steps: 100
