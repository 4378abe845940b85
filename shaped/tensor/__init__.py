"""`Tensor` and `Device`, the ops on them, and the one dispatch point that runs every op."""
