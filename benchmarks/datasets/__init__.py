"""Build the data files of the quality tables from local copies of their sources. See docs/data.md."""
