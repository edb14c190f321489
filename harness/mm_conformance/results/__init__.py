"""The one model of a run's outcome, which every command and every report takes."""
