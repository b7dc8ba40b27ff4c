"""What every other package shares: steers, prompts, vector sets, the Parquet store and the reader of tables."""
