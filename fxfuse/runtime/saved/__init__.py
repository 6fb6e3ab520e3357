"""The ops of a graph that can leave the process, and the data that they carry."""
