"""The rules that every verdict keeps, one to a file, with sequences that would break each."""
