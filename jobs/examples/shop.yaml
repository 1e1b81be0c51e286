# A multi-task ranker (DCN-v2 and MMoE) that predicts clicks, purchases and dwell time, on a generated log.
#
#   python -m evenkeel.jobs.examples.shop . && SHOP=$PWD evenkeel run shop.yaml
ranks: 2

data:
  train: ${SHOP}/shop.csv
  slices: [device]

model:
  kind: ranker
  features:
    region..shop: id
    price: {kind: number, normalize: log}
    position: {kind: id, serving_value: 1}
  embedding_dim: 8
  cross_layers: 2
  layers: [64, 32]
  experts: 2
  tasks:
    click: {label: clicked}
    buy: {label: bought, given: click}
    dwell: {label: seconds, given: click, loss: huber}

train:
  epochs: 6
  batch_size: 1024
  optimizer: {kind: adam, learning_rate: 5e-3}
  schedule: cosine
