"""Which files a job names, and whether they are still those of its run."""
