"""Works out which mistake of a sampler accounts for the tokens that it has chosen."""
