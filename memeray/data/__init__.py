"""Dataset readers, the row schema and the one preprocessing. Nothing here imports torch."""
