# A two-tower model with side tables, which predicts whether a user rates a film 4 or more. The data is MovieLens 100k,
# by GroupLens Research, in RecBole's layout: ml-100k.inter, ml-100k.user and ml-100k.item.
#
#   ML100K=path/to/ml-100k evenkeel run ml100k_liked.yaml
ranks: 2

data:
  train: ${ML100K}/ml-100k.inter
  join:
    - {files: "${ML100K}/ml-100k.user", key: "user_id:token"}
    - {files: "${ML100K}/ml-100k.item", key: "item_id:token", quotes: false}
  validation: 0.1
  label: {column: "rating:float", at_least: 4}

model:
  kind: dssm
  user:
    user: {kind: id, column: "user_id:token"}
    age: {kind: number, column: "age:token", buckets: 8}
    gender: {kind: id, column: "gender:token"}
    occupation: {kind: id, column: "occupation:token"}
  item:
    film: {kind: id, column: "item_id:token"}
    year: {kind: id, column: "release_year:token"}
    genres: {kind: ids, column: "class:token_seq"}
  # Hidden layers overfit a data set this small, so each tower sums its embeddings, with L2 regularization.
  layers: []
  embedding_dim: 64
  similarity: dot
  temperature: 1

train:
  epochs: 20
  batch_size: 1024
  optimizer: {kind: adam, learning_rate: 5e-3, embedding_l2: 0.025}
  schedule: cosine
