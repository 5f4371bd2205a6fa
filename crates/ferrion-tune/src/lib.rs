//! The search for the fastest config.
