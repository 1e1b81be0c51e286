# A custom model that attends to each user's history, on the generated click log.
#
#   evenkeel examples && evenkeel run evenkeel-examples/jobs/examples/attention.yaml
ranks: 2

data:
  train: clicks.csv
  label: clicked
  slices: [{unseen: user}]

model:
  kind: custom
  file: attention.py
  features:
    user: {kind: id, dim: 16}
    item: {kind: id, dim: 16}
    history: {kind: ids, table: item, pooling: none, mask: true}

train:
  epochs: 3
  batch_size: 512
  optimizer: {kind: adam, learning_rate: 0.01}
