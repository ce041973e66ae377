"""What makes a score of two embeddings, and what `fit` learns."""
