"""Time, memory and size of exports."""
