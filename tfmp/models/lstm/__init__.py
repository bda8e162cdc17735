"""A bidirectional LSTM encoder, and an LSTM decoder that attends to the source after each layer."""
