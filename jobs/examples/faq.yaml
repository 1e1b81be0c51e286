# Text retrieval for an FAQ, from an Excel sheet with the columns id, query and response. Every row is a positive pair.
#
#   FAQ=path/to/faq.xlsx evenkeel run faq.yaml
#   evenkeel recommend runs/faq --query "How do I change my password?" -k 3
ranks: 2

data:
  train: ${FAQ}
  validation: {share: 0.2, by_group: query}

model:
  kind: dssm
  user:
    query: {kind: text, tokens: trigrams, hash_buckets: 30000, max_length: 150}
  item:
    response: {kind: text, tokens: trigrams, table: query, max_length: 300}
  layers: []
  embedding_dim: 512
  biases: false
  loss: softmax
  top_k: [1, 10]

train:
  epochs: 10
  batch_size: 128
  optimizer: {kind: adam, learning_rate: 3e-3}
  best_by: mrr
