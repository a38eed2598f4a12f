"""The A/B test: `trial` runs each arm through `measure`, and `summary` and `report` tell the outcome."""
