"""Installs what the tests need beside the package. These run on a bare Python."""
