//! CUDA graphs.

pub struct Graph;
