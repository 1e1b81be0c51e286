# A regularized two-tower model that predicts whether a user rates a film 4 or more. The data is MovieLens
# "latest small", by GroupLens Research, in which many films have very few ratings.
#
#   MOVIELENS=path/to/ml-latest-small evenkeel run movielens_liked.yaml
ranks: 2

data:
  train: ${MOVIELENS}/ratings.csv
  join:
    - {files: "${MOVIELENS}/movies.csv", key: movieId}
  validation: 0.1
  label: {column: rating, at_least: 4}

model:
  kind: dssm
  user:
    userId: id
  item:
    movieId: id
    genres: {kind: ids, separator: "|"}
    title: text
  layers: []
  similarity: dot
  temperature: 1

train:
  epochs: 15
  batch_size: 1024
  # `embedding_l2_per_id` regularizes rare films most. Weight decay keeps the bias layers from growing to cancel it.
  optimizer: {kind: adam, learning_rate: 8e-3, embedding_l2: 0.005, embedding_l2_per_id: 2, weight_decay: 1}
  embedding_optimizer: {kind: adam, learning_rate: 8e-3}
  schedule: cosine
