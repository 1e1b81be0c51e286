data:
  train: clicks.csv
  label: clicked

model:
  kind: fm
  features:
    user: id
    item: id
    category: id
    price: {kind: number, normalize: log}
  embedding_dim: 8

train:
  epochs: 3
  batch_size: 512
  optimizer: {kind: adam, learning_rate: 0.01}

accept:
  at_least: {auc: 0.75}
