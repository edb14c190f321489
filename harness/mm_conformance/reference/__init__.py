"""The references: their weights, the plain pass and the twin."""
