# Machine translation from English to Chinese, on sentence pairs by the Tatoeba contributors (CC BY 2.0).
# The file is tab-separated and has no header.
#
#   PAIRS=path/to/cmn.txt evenkeel run translation.yaml
#   evenkeel generate runs/translation --prompt "I am hungry."
ranks: 2

data:
  train: {files: "${PAIRS}", delimiter: tab, quotes: false, columns: [english, chinese, credit]}
  # A sentence can have several translations. The group split keeps them together, so that none leaks into validation.
  validation: {share: 0.05, by_group: english}

model:
  kind: seq2seq
  input: {column: english, tokens: words, lowercase: true, max_length: 14}
  target: {column: chinese, vocabulary_size: 2000, max_length: 18}
  embedding_dim: 64
  units: 128
  cell: gru

train:
  epochs: 3
  batch_size: 128
  optimizer: {kind: adam, learning_rate: 8e-3, clip_norm: 1}
  schedule: {kind: plateau, patience: 1}
