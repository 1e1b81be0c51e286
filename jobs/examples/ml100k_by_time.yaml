# Two-tower retrieval with a temporal split and time decay, on MovieLens 100k by GroupLens Research.
# The validation rows include cold-start users, so `unknown_rate` trains an embedding for unknown users.
#
#   ML100K=path/to/ml-100k evenkeel run ml100k_by_time.yaml
ranks: 2

data:
  train: ${ML100K}/ml-100k.inter
  validation: {share: 0.2, by_time: "timestamp:float"}
  recency: {time: "timestamp:float", half_life: 7d}

model:
  kind: dssm
  user:
    user: {kind: id, column: "user_id:token", unknown_rate: 0.6}
  item:
    film: {kind: id, column: "item_id:token"}
  layers: []
  embedding_dim: 12
  similarity: dot
  loss: softmax

train:
  epochs: 8
  batch_size: 1024
  optimizer: {kind: adam, learning_rate: 2e-2, embedding_l2: 0.05}
  schedule: cosine
  best_by: recall_at_100
  evaluate_every_steps: 200
