# A two-tower model that predicts whether a user likes a film, on MovieLens "latest small", by GroupLens Research.
# Unpack https://files.grouplens.org/datasets/movielens/ml-latest-small.zip anywhere, and run:
#
#   MOVIELENS=path/to/ml-latest-small evenkeel run jobs/examples/movielens.yaml
name: movielens
ranks: 2
seed: 0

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
  embedding_dim: 32
  layers: [128, 64]

train:
  epochs: 3
  batch_size: 1024
  optimizer: {kind: adam, learning_rate: 2e-3}
  evaluate_every_steps: 25

checkpoint: {every_steps: 50, probation_steps: 20, keep: 3}
