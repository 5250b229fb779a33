"""From a model to a source graph. Every private name of torch, and every version difference, lives here."""
