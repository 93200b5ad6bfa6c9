"""A byte-level GPT, its data, and the small loop that `train` and `compare` share."""
