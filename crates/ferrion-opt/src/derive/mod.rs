//! Derivatives of kernels.
