"""The recipe for the demo drafter: `generate` the target's answers, then `train` on them."""
