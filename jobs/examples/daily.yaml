# Daily retraining with a warm start and quality gates. docs/how-to/daily-retraining.md describes the whole routine.
#
#   python -m evenkeel.jobs.examples.daily logs
#   TODAY=$PWD/logs/day-1 TOMORROW=$PWD/logs/day-2 evenkeel run jobs/examples/daily.yaml \
#       --run-dir runs/day-1 --set 'accept.max_drop={}'
#   TODAY=$PWD/logs/day-2 TOMORROW=$PWD/logs/day-3 evenkeel run jobs/examples/daily.yaml \
#       --run-dir runs/day-2 --set train.init_from=runs/day-1
name: daily
ranks: 2

data:
  train: {files: "${TODAY}/*.csv", min_files: 24, marker: _SUCCESS}
  validation: ${TOMORROW}/00.csv    # Validate on later rows, as the model will see in serving.
  label: clicked
  order: files                      # Train in time order, so that the newest hour comes last.
  shuffle_window: 2000
  cache_gigabytes: 20

model:
  kind: dssm
  user:
    user: id
    history: {kind: ids, table: item}
  item:
    item: id
    category: id
    price: {kind: number, normalize: log}
  embedding_dim: 16
  layers: [64, 32]
  max_age_runs: 30                  # Remove an item from the catalogue after 30 daily runs without it.

train:
  epochs: 1
  batch_size: 256
  optimizer: {kind: adam, learning_rate: 5e-3}

checkpoint: {every_steps: 20, probation_steps: 20, keep: 10}    # Keep checkpoints from the whole day.

accept:
  data: true                        # Reject the run before training if a column is missing or has drifted.
  at_least: {auc: 0.7, calibration: 0.8}
  at_most: {calibration: 1.25}
  max_drop: {auc: 0.01}
  max_auc_dip: 0.12
  max_lost_share: 0.001
