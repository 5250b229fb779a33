"""The package's version, which exported files record."""

__version__ = "0.1.0"
