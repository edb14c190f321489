"""Any server with an OpenAI-style chat or transcription endpoint."""
