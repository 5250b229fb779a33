"""Other exporters' interfaces, as thin layers over ours. No stage of an export imports this package."""
