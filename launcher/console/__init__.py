"""What the launcher prints on the terminal."""
