"""Models of transformers and timm, by name: loaded, given examples, exported and made to generate."""
