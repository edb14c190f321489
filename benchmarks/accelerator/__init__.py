"""Runs healthy models on a device, in each dtype: `python -m benchmarks.accelerator cuda`.

It prints how near each came to the limits. Every failure here is a false alarm. A run that is
already in the work folder is judged again and not repeated. For a machine with no network, first
run `scripts/pack-accelerator-check` on one that has.
"""
