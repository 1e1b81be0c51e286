name: released
data: {train: log.csv, validation: held_out.csv, label: clicked, join: [{files: items.csv, key: item}], cache: cache}
model:
  kind: dssm
  user: {user: id, liked: {kind: ids, max_length: 3, history: {of: item, by: user, time: time}}}
  item: {item: id, tags: {kind: ids, separator: "|"}}
  embedding_dim: 2
  layers: []
  loss: softmax
  similarity: dot
train:
  max_steps: 10
  batch_size: 16
  optimizer: {kind: adagrad, learning_rate: 0.1, initial_accumulator: 0.01}
checkpoint: {every_steps: 10, keep: 1}
metrics: {tensorboard: false}
