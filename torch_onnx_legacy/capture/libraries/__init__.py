"""What capture must know about particular libraries, a file for each."""
