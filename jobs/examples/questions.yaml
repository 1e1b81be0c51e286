# Answer selection with hard negatives, on TREC QA (Wang et al. 2007, Yao et al. 2013), as CSV files with the
# columns qtext, label and atext. The metric `user_mrr` is the MRR over each question's own candidate answers.
#
#   TRECQA=path/to/trecqa evenkeel run questions.yaml
ranks: 2

data:
  train: ${TRECQA}/train.csv
  validation: ${TRECQA}/dev.csv

model:
  kind: dssm
  user:
    # With feature hashing, a word that is not in the training data still matches between question and answer.
    question: {kind: text, column: qtext, tokens: trigrams, hash_buckets: 30000, max_length: 150}
  item:
    answer: {kind: text, column: atext, tokens: trigrams, table: question, max_length: 300}
  layers: []
  embedding_dim: 512
  biases: false
  loss: softmax
  negatives: {file: 4}

train:
  epochs: 3
  batch_size: 512
  optimizer: {kind: adam, learning_rate: 3e-3}
  best_by: user_mrr
  evaluate_every_steps: 5
