"""Drafter checkpoints: reading them, finding the settings that their shapes do not tell, writing them."""
