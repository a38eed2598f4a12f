"""Attention backends that verify trees, beside the stock ones that still serve prefill."""
