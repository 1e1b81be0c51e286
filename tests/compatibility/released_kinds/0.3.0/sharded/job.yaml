name: released
data: {train: log.csv, validation: held_out.csv, label: clicked, cache: cache}
model:
  kind: dssm
  user: {user: id, liked: {kind: ids, max_length: 3, history: {of: item, by: user, time: time}}}
  item: {item: {kind: id, evict_after_runs: 1}, site: {kind: id, hash_buckets: 300}}
  embedding_dim: 2
  layers: [3]
  top_k: [2]
train:
  init_from: accepted
  tables: sharded
  embedding_optimizer: {kind: rowwise_adagrad, learning_rate: 0.1}
  max_steps: 10
  batch_size: 16
  optimizer: {kind: adam, learning_rate: 0.02, epsilon: 1e-3}
checkpoint: {every_steps: 5, incremental: true, keep: 1}
metrics: {tensorboard: false}
