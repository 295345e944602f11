"""Devices, processes, random state and signals."""
