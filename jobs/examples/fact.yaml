# Binary classification with class weights, on simulated events of the FACT telescope. Each class is one HDF5 file.
# The features are listed explicitly, because other columns hold the simulation's ground truth and would leak the label.
#
#   FACT=path/to/fact evenkeel run fact.yaml
ranks: 2

data:
  train:
    - {files: "${FACT}/gamma.hdf5", label: 1}
    - {files: "${FACT}/proton.hdf5", label: 0}
  validation: 0.2
  balance: true

model:
  kind: classifier
  features:
    image:
      kind: numbers
      normalize: log
      columns: [size, width, length, num_islands, num_pixel_in_shower, leakage1, leakage2, "concentration_*",
                "photoncharge_shower_*", skewness_long, kurtosis_long, kurtosis_trans, timespread, slope_spread]
  layers: [64, 64]
  dropout: 0.2

train:
  epochs: 40
  batch_size: 128
  optimizer: {kind: adam, learning_rate: 3e-3}
  schedule: cosine
