"""What each call means: checks a request, turns it into work for the engine, and shapes the results."""
