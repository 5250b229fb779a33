"""Symbolics that were written for other exporters, and what they need to run on our builder."""
