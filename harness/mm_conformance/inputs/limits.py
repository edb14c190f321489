"""Upper bounds on input, set above real use. The schemas hold the bounds on single fields."""

JSON_BYTES = 1 << 20
JSON_DEPTH = 16
REPEATS = 1000
SCHEDULED_REQUESTS = 100_000_000
CONCURRENCY = 1024
REQUESTS_PER_CASE = 256
ASSETS_PER_REQUEST = 64
ASSET_BYTES = 256 << 20
DOWNLOAD_SECONDS = 300
IMAGE_PIXELS = 64_000_000
PIXELS_PER_CASE = 512_000_000
VIDEO_FRAMES = 108_000
VIDEO_PIXELS = 120_000_000_000
"""The most pixels in all frames of a video together, which is about half an hour of 1080p30.

Frames that are not sampled count too, since all of them may have to be decoded.
"""
ANIMATION_PIXELS = 1_000_000_000
MEDIA_SECONDS = 1800
SAMPLE_RATES = range(1000, 768_001)
AUDIO_SAMPLES = 200_000_000
EDGE_OPTION = 16384
ANSWER_TOKENS = 8192
LINE_BYTES = 512 << 20
LINE_DEPTH = 64
"""How deeply a line of a JSONL file may be nested. Tool schemas nest deeper than case files."""
