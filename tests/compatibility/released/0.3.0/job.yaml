name: released
data: {train: clicks.csv, validation: 0.2, label: clicked, cache: cache}
model:
  kind: dssm
  user:
    user: id
    history: {kind: ids, table: item}
  item:
    item: id
    category: {kind: id, hash_buckets: 8}
    price: {kind: number, normalize: log}
  embedding_dim: 2
  layers: [4, 2]
train:
  max_steps: 30
  batch_size: 32
  optimizer: {kind: adam, learning_rate: 0.02}
  evaluate_every_steps: 15
checkpoint: {every_steps: 10, probation_steps: 3, keep: 1}
recovery: {mode: rollback}
metrics: {tensorboard: false}
