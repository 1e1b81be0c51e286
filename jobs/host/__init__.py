"""Checks of a host's software, data and memory."""
