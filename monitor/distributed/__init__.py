"""Communication between ranks, on MPI or Horovod."""
