"""Compares a compiled model with its original."""
