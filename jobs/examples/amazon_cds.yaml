# Two-tower retrieval with sampled softmax, on J. McAuley's Amazon CD reviews in RecZoo's split AmazonCDs_m1.
# Each line of train.txt and test.txt holds a user and their items, so first convert both files to user-item pairs:
#
#   awk 'BEGIN {print "user,item"} {for (n = 2; n <= NF; n++) print $1 "," $n}' train.txt > train.csv
#   AMAZON_CDS=path/to/csv-folder evenkeel run amazon_cds.yaml
ranks: 2

data:
  train: ${AMAZON_CDS}/train.csv
  validation: ${AMAZON_CDS}/test.csv

model:
  kind: dssm
  user: {user: id}
  item: {item: id}
  layers: []
  biases: false
  embedding_dim: 128
  loss: softmax
  temperature: 0.16
  negatives: {batch: 512, sampled: 128}
  exclude_seen: true
  top_k: 20

train:
  epochs: 40
  batch_size: 8192
  # A cosine ignores a vector's norm. Weight decay shrinks the random initial values, so that updates keep their effect.
  embedding_optimizer: {kind: rowwise_adagrad, learning_rate: 0.1, initial_accumulator: 0, weight_decay: 1}
  schedule: cosine
  # The validation file is the test set. Only the last step is evaluated, so that it is not used for model selection.
  evaluate_every_steps: 1000000

checkpoint: {every_steps: 1000}
