"""Checkpoints, which are copies of the state that cannot be rewound."""
