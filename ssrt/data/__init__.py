"""Data, from files to tensors: a reader for each format -> records -> index -> pixel cache -> loader."""
