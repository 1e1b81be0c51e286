name: released
data: {train: [log.csv, wrong.csv], validation: held_out.csv, slices: [site, {unseen: item}], cache: cache}
model:
  kind: ranker
  features: {user: id, item: id, words: text, size: {kind: id, serving_value: small}}
  embedding_dim: 2
  cross_layers: 1
  experts: 2
  layers: [3]
  task_layers: [2]
  tasks:
    click: {label: clicked}
    spend: {label: price, given: click, loss: huber}
    visits: {label: time, loss: poisson}
train:
  max_steps: 10
  batch_size: 16
  optimizer: {kind: adam, learning_rate: 0.02, epsilon: 1e-3}
checkpoint: {every_steps: 10, keep: 1}
metrics: {tensorboard: false}
