"""Other exporters' interfaces, as thin layers over `export`: the patch and `dynamo_export`."""
