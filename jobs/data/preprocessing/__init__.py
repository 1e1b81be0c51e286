"""What is learned from the training rows before training: splits, labels, weights, vocabularies and transforms."""
