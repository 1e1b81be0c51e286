"""Lists a job's files, and checks that they are complete and still those of its run."""
