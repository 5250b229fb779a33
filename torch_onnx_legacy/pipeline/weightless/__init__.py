"""Export without the weights in memory: models built without them, and checkpoints read tensor by tensor."""
