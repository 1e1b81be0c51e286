"""Fault injection, and the replay of an incident."""
