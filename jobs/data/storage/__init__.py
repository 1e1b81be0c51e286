"""Lists, reads and writes files, whether they are local or on an object store."""
