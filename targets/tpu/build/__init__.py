"""The build half: a graph in, StableHLO and executables out."""
