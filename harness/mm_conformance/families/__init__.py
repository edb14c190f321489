"""Loads and prompts any Hugging Face model in one generic way.

A family is the set of models that share a `model_type`. The few families that the generic way does
not fit have an entry in `profiles.json`, and some have a module here.
"""
