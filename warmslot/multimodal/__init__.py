"""Images: decoding them, laying them out as tokens, and the encoders that make rows of them."""
