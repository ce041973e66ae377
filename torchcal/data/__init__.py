"""The one data path: batches, labels, the encoder, copies and ranks."""
