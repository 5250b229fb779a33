"""`export`: it checks the user's arguments, and hands the model to the pipeline."""
