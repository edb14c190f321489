"""Works out where a failure lies and what causes it, from what a recording holds.

A *stage* is a part of the engine, such as the encoder. A *cause* is a known mistake, such as
swapped colours. run/investigate/ gathers the evidence, and this package draws the conclusions.
"""
