# Sentiment classification on Pang and Lee's sentence polarity data. Each class is a file with one sentence per line.
#
#   REVIEWS=path/to/rt-polarity evenkeel run reviews.yaml
#   evenkeel predict runs/reviews folder-of-text-files -o labels.csv
ranks: 2

data:
  train:
    - {files: "${REVIEWS}/rt-polarity.pos", format: text, label: positive}
    - {files: "${REVIEWS}/rt-polarity.neg", format: text, label: negative}
  validation: 0.1

model:
  kind: classifier
  features:
    text: {kind: text, max_length: 60}
  embedding_dim: 64
  layers: []
  dropout: 0.5

train:
  epochs: 8
  batch_size: 128
  optimizer: {kind: adam, learning_rate: 3e-3}
  schedule: cosine
