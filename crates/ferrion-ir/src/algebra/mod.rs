//! What is known of arithmetic before it runs: constants, identities and ranges.
