"""Works out which serving condition a failure under `stress` needs, from recorded evidence."""
