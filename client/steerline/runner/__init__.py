"""Running a spec over some prompts, into memory, a folder, one file or the server's disk."""
