//! The CPU back end against the interpreter, on every instruction set that can be run here.
//!
//! Where `aarch64-linux-gnu-gcc` is installed, each kernel is also built for NEON, and where
//! `qemu-aarch64` is too, it is run.

mod blocks;
mod elementwise;
mod machine;
mod maths;
mod sketch;
