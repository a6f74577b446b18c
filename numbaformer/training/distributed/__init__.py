"""Training one model on several processes, with MPI."""
