"""What `evenkeel init` and `evenkeel check` make of a file."""
