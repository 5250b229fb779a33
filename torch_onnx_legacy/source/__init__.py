"""The source graph, which every capture produces, and the passes that make it pure."""
