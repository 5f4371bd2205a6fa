//! A call as data: its buffers, sizes, conditions and steps.
