"""What every package uses: errors, settings, the run folder's file names, atomic writes and formatting."""
