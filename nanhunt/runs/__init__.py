"""The run folder's format. docs/run-folder.md describes it."""
