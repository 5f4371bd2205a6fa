//! Fusion of a graph of operators into kernels.
