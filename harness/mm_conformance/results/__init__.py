"""The data classes for a run's outcome, which every command and every report works with."""
