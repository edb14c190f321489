"""The adapter for any server that has an OpenAI-style chat or transcription endpoint."""
