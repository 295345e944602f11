"""Trained models: their specification, families, codecs and conditioners."""
