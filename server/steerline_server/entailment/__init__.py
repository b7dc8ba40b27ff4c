"""The small entailment model behind the default judge. It runs beside the engine, whichever that is."""
