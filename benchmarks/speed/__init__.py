"""How fast Evenkeel trains, beside Horovod. docs/design/performance.md has the method."""
