"""Metrics of samples: distances between features, copy detection and straightness."""
