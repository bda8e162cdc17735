"""Translation with an encoder-decoder, on packed pairs."""
