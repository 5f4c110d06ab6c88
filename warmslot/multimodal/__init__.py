"""Image inputs: decoding them, the ids that stand for them in a prompt, and the vision encoders that embed them."""
