"""What an export must know about particular libraries, a file for each."""
