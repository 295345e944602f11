"""Readers for a user's data, and writers for samples."""

from straightflow.data.dataset import LoadedData
from straightflow.data.sources import DataSource, read_data, read_matching_data

__all__ = ["DataSource", "LoadedData", "read_data", "read_matching_data"]
