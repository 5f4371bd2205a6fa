//! The facts that a signature states of a call's tensors and numbers.
