"""Small utilities that every stage may use."""
