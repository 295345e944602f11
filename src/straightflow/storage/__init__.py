"""Files: atomic writes, the tensor format, its migrations, caches and downloads."""
