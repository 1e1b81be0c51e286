# Two-tower retrieval on MovieLens 100k, by GroupLens Research. Every rating counts as a positive (implicit feedback).
#
#   ML100K=path/to/ml-100k evenkeel run ml100k_retrieval.yaml
#   evenkeel recommend runs/ml100k_retrieval --user 42 --exclude-seen
ranks: 2

data:
  train: ${ML100K}/ml-100k.inter
  validation: 0.1

model:
  kind: dssm
  user:
    user: {kind: id, column: "user_id:token"}
  item:
    film: {kind: id, column: "item_id:token"}
  layers: []
  embedding_dim: 12
  similarity: dot
  loss: softmax

train:
  epochs: 15
  batch_size: 1024
  optimizer: {kind: adam, learning_rate: 2e-2, embedding_l2: 0.05}
  schedule: cosine
  best_by: recall_at_100
  evaluate_every_steps: 200
