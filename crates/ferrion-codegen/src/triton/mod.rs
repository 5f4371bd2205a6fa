//! Prints the tile IR as Triton source.
