"""Diagnosis of a fault, and the recovery action that follows."""
