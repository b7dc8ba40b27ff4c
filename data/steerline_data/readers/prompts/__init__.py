"""From a table of cells to prompts, with their choices, pairs and labels."""
